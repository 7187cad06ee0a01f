//! The script that makes a host a worker under systemd.

use fairq_common::text::shell_word;

const UNIT: &str = include_str!("../../deploy/systemd/fairq-worker.service");
const CGROUPS: &str = include_str!("../../deploy/systemd/fairq-worker-cgroups.conf");

/// The password is never an argument of a program, where others could read it.
pub fn installer(name: &str, url: &str, namespace: &str) -> String {
    let settings = shell_word(&format!("amqp = {}\nnamespace = {namespace:?}", toml::Value::from(url)));
    format!(
        r#"#!/bin/sh
# Makes this host the worker {name}. Run it as root.
set -eu
[ -x /usr/local/bin/fairq ] || [ -x /usr/bin/fairq ] ||
    {{ echo "First install fairq's package, or copy fairq to /usr/local/bin." >&2; exit 1; }}
id fairq-task >/dev/null 2>&1 || useradd --system --user-group --create-home --home-dir /var/lib/fairq-task fairq-task
mkdir -p /etc/fairq /etc/systemd/system/fairq-worker.service.d
(umask 077 && rm -f /etc/fairq/worker.toml && printf '%s\n' {settings} >/etc/fairq/worker.toml)
grep -qsF -e '--name {name} ' /etc/fairq/worker.env ||
    echo 'FAIRQ_WORKER_FLAGS=--name {name} --run-as fairq-task' >/etc/fairq/worker.env
# The package has its own unit, and keeps that up to date.
[ -e /lib/systemd/system/fairq-worker.service ] || cat >/etc/systemd/system/fairq-worker.service <<'END'
{UNIT}END
if [ "$(systemctl --version | sed -n '1s/^systemd \([0-9]*\).*/\1/p')" -ge 254 ]; then
    cat >/etc/systemd/system/fairq-worker.service.d/cgroups.conf <<'END'
{CGROUPS}END
fi
systemctl daemon-reload
systemctl enable --quiet fairq-worker
systemctl restart fairq-worker
echo 'The worker {name} is started. See: journalctl --unit fairq-worker'
"#
    )
}
