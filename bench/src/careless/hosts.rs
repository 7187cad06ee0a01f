//! A task that uses up something of its worker's, beside a healthy worker.
//!
//! The sick worker has namespaces or an account of its own, so the machine itself runs out of nothing.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use serde_json::json;

use super::large_jobs::outcome;
use super::{Scene, Seen};

/// Its name comes first, so that it is chosen where the two workers are equally good.
const SICK: &str = "ailing";
/// The limit on processes doesn't hold for root, and counts all that an account runs.
const UNUSED_ACCOUNT: &str = "64999";

pub async fn full_disk(scene: &mut Scene<'_>) -> Result<Seen> {
    let (state, mib) = (scene.cluster.state_dir(SICK), 16 * scene.size);
    fs::create_dir(&state)?;
    let mount = format!(r#"mount -t tmpfs -o size={mib}m,mode=700 tmpfs '{}' && exec "$@""#, state.display());
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &mount, "sh"];
    harm(scene, &wrapper, &format!("head -c {}M /dev/zero >fill; sleep 4", 2 * mib)).await
}

pub async fn no_processes(scene: &mut Scene<'_>) -> Result<Seen> {
    let (state, most) = (scene.cluster.state_dir(SICK), 100 + 50 * scene.size);
    let mut wrapper = vec!["unshare", "--map-root-user"];
    if rustix::process::geteuid().is_root() {
        fs::create_dir(&state)?;
        std::os::unix::fs::chown(&state, Some(UNUSED_ACCOUNT.parse()?), None)?;
        fs::set_permissions(&scene.rig.dir, Permissions::from_mode(0o711))?;
        // It keeps the right to read, since the program may lie in root's home.
        wrapper = vec!["setpriv", "--reuid", UNUSED_ACCOUNT, "--regid", UNUSED_ACCOUNT, "--clear-groups"];
        wrapper.extend(["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]);
    }
    let limit = format!("--nproc={most}");
    wrapper.extend(["prlimit", &limit]);
    // bash tries again when it can't fork, and so takes any room that comes free.
    harm(scene, &wrapper, &format!("exec bash -c 'for _ in {{1..{most}}}; do sleep 9 & done; wait'")).await
}

async fn harm(scene: &mut Scene<'_>, wrapper: &[&str], command: &str) -> Result<Seen> {
    let worker = scene.cluster.worker_under(wrapper, SICK, &["--gpu-ids", "none"]).await;
    scene.workers.push(worker.context("this case needs root or user namespaces; leave it out with --cases")?);
    let scene = &*scene;
    let run = async {
        let id = scene
            .submit(json!({"command": command, "hosts": [SICK], "time_limit": 5, "grace": 1, "max_lost": 0}))
            .await?;
        Ok(outcome(&scene.cluster.client.wait(id).await?))
    };
    scene.watch(run).await
}
