//! The targets, and how the figures stand against them.

use comfy_table::Table;

use self::Bound::{AtLeast, AtMost};
use crate::figures::{Figures, markdown, rounded};

#[derive(Clone, Copy)]
enum Bound {
    AtLeast,
    AtMost,
}

/// A figure, the figure that it is divided by, the value to reach, and a further aim.
type Target = (&'static str, Option<&'static str>, Bound, f64, Option<f64>);

const CELERY: Option<&str> = Some("Celery echo, tasks/s");
const TARGETS: &[Target] = &[
    ("echo jobs, tasks/s", CELERY, AtLeast, 10.0, Some(15.0)),
    ("echo jobs, tasks/s", Some("Dramatiq echo, tasks/s"), AtLeast, 3.0, None),
    ("echo array, tasks/s", CELERY, AtLeast, 25.0, Some(60.0)),
    ("Python function, tasks/s", CELERY, AtLeast, 5.0, Some(10.0)),
    ("/bin/true, tasks/s", Some("Celery /bin/true, tasks/s"), AtLeast, 1.7, None),
    ("/bin/true, tasks/s", Some("bare /bin/true, spawns/s"), AtLeast, 0.88, Some(0.95)),
    ("/bin/true, tasks/s", Some("HyperQueue /bin/true, tasks/s"), AtLeast, 1.0, None),
    ("stored call, p50 ms", Some("Celery round trip, p50 ms"), AtMost, 1.2, Some(0.9)),
    ("stored call, p99 ms", Some("Celery round trip, p99 ms"), AtMost, 1.2, Some(0.9)),
    ("held call, p50 ms", Some("Celery round trip, p50 ms"), AtMost, 0.6, Some(0.4)),
    ("held call, p99 ms", Some("Celery round trip, p99 ms"), AtMost, 0.6, Some(0.4)),
    ("large file up and back, MiB/s", Some("rsync: large file up and back, MiB/s"), AtLeast, 0.5, None),
    ("files: most growth of a process, MiB", None, AtMost, 100.0, None),
    ("small files up and back, MiB/s", Some("rsync: small files up and back, MiB/s"), AtLeast, 0.5, None),
    ("small files up, MiB/s", Some("rsync: small files up, MiB/s"), AtLeast, 0.5, None),
    ("one small file changed, ms", Some("rsync: one small file changed, ms"), AtMost, 1.0, None),
    ("fetches of an array's snapshot by each worker", None, AtMost, 1.0, None),
    ("job during transfers, p99 ms", None, AtMost, 250.0, None),
    ("echo of a key beyond ssh's, p50 ms", None, AtMost, 3.0, None),
    ("shell at its prompt, ms", Some("ssh: shell at its prompt, ms"), AtMost, 1.0, None),
    ("stdin, MiB/s", Some("ssh: stdin, MiB/s"), AtLeast, 0.33, None),
    ("forwarded port, MiB/s", Some("ssh: forwarded port, MiB/s"), AtLeast, 0.33, None),
    ("Python map, calls/s", Some("Ray tasks, calls/s"), AtLeast, 10.0, None),
    ("Python submit, calls/s", Some("Ray tasks, calls/s"), AtLeast, 3.0, None),
    ("model as a warm class, sentences/s", Some("model in a plain pool, sentences/s"), AtLeast, 0.9, None),
    ("long map: client late, MiB", Some("long map: client early, MiB"), AtMost, 1.1, None),
    ("idle worker, MiB", None, AtMost, 12.0, Some(8.0)),
    ("leader's peak, MiB", None, AtMost, 2048.0, None),
    ("successor's peak, MiB", None, AtMost, 2048.0, None),
    ("takeover, s", None, AtMost, 10.0, None),
    ("lost workers and stopped tasks", None, AtMost, 0.0, None),
    ("10x: freed slot, p50 ms", Some("1x: freed slot, p50 ms"), AtMost, 1.5, None),
    ("10x: freed slot, scheduler CPU µs", Some("1x: freed slot, scheduler CPU µs"), AtMost, 1.5, None),
    ("10x: status, p50 ms", Some("1x: status, p50 ms"), AtMost, 1.5, None),
    ("10x: summary, p50 ms", Some("1x: summary, p50 ms"), AtMost, 1.5, None),
    ("10x: jobs, p50 ms", Some("1x: jobs, p50 ms"), AtMost, 1.5, None),
    ("job in a flood of echo, p99 ms", None, AtMost, 250.0, None),
    ("job in a flood of /bin/true, p99 ms", None, AtMost, 250.0, None),
    ("endless: scheduler late, MiB", Some("endless: scheduler early, MiB"), AtMost, 1.1, None),
    ("endless: worker late, MiB", Some("endless: worker early, MiB"), AtMost, 1.1, None),
    ("endless: Redis late, MiB", Some("endless: Redis early, MiB"), AtMost, 1.1, None),
];

/// It has the targets whose figures were all measured.
pub fn table(figures: &Figures) -> Table {
    let mut table = markdown(["Figure", "Divided by", "Measured", "Target", "Further aim"]);
    for &(name, base, bound, reach, aim) in TARGETS {
        let divisor = base.map_or(Some(1.0), |base| figures.median(base));
        let Some(value) = figures.median(name).zip(divisor).map(|(value, divisor)| value / divisor) else { continue };
        let judge = |goal: f64| {
            let (sign, is_met) = match bound {
                AtLeast => ("≥", value >= goal),
                AtMost => ("≤", value <= goal),
            };
            format!("{sign} {goal}: {}", if is_met { "met" } else { "MISSED" })
        };
        table.add_row([name, base.unwrap_or(""), &rounded(value), &judge(reach), &aim.map(judge).unwrap_or_default()]);
    }
    table
}
