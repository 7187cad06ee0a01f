//! What a job takes from the shell that submits it.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use fairq_common::{Json, text};

use super::draft::Draft;

/// What a virtualenv or a conda environment needs.
const USUAL: &[&str] = &["PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "LD_LIBRARY_PATH"];
/// These describe the submitting shell, and would be false in the task.
const LOCAL: &[&str] = &["PWD", "OLDPWD", "SHLVL", "_", "HOSTNAME", "CUDA_VISIBLE_DEVICES"];

/// FAIRQ_AMQP and FAIRQ_REDIS hold passwords. The rest is the worker's to set, and would point a job
/// that is submitted from a gang at that gang.
const LOCAL_PREFIXES: &[&str] = &[
    "FAIRQ_",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PET_",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Export {
    All,
    None,
}

/// Fills in the directory and variables that the job doesn't give itself.
pub fn add(job: &mut Draft, export: Option<Export>) {
    // A function is the worker's program, and stays warm across callers' shells.
    let is_function = job.has("function");
    if !is_function
        && !job.has("cwd")
        && let Some(dir) = env::current_dir().ok().and_then(|dir| dir.into_os_string().into_string().ok())
    {
        job.set("cwd", &dir);
        job.set("cwd_optional", &true);
    }
    let is_wanted = |name: &str| match export {
        Some(Export::All) => !LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !LOCAL.contains(&name),
        Some(Export::None) => false,
        None => !is_function && USUAL.contains(&name),
    };
    let mut variables: BTreeMap<String, Json> = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, value)| is_wanted(name) && text::check_variable(name, value).is_ok())
        .map(|(name, value)| (name, Json::of(&value)))
        .collect();
    if job.has("image")
        || job.get::<Vec<Draft>>("gang").is_some_and(|gang| gang.iter().any(|member| member.has("image")))
    {
        let of_this_host =
            variables.extract_if(.., |name, _| USUAL.contains(&name.as_str()) || name == "HOME").collect();
        give_to_members_without_image(job, of_this_host);
    }
    add_variables(job, variables);
}

/// A variable that the job sets itself keeps its value.
fn add_variables(job: &mut Draft, mut variables: BTreeMap<String, Json>) {
    match job.get::<Draft>("env") {
        Some(own) => variables.extend(own.into_entries()),
        // Left as it is, for the parser to refuse.
        None if job.has("env") => return,
        None => {}
    }
    job.set("env", &variables);
}

/// In an image, this host's paths would hide the image's own programs.
fn give_to_members_without_image(job: &mut Draft, mut variables: BTreeMap<String, Json>) {
    let Some(mut gang) = job.get::<Vec<Draft>>("gang").filter(|_| !job.has("image")) else { return };
    let of_the_job = job.get::<Draft>("env").unwrap_or_default();
    variables.retain(|name, _| !of_the_job.has(name));
    for member in gang.iter_mut().filter(|member| !member.has("image")) {
        add_variables(member, variables.clone());
    }
    job.set("gang", &gang);
}

pub fn login_name() -> Option<String> {
    let from_system = || {
        let output = Command::new("id").arg("-un").output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
    };
    ["USER", "LOGNAME"].iter().find_map(|name| env::var(name).ok().filter(|name| !name.is_empty())).or_else(from_system)
}

#[test]
fn only_members_without_an_image_get_this_hosts_path() {
    let mut job: Draft = serde_json::from_str(r#"{"gang": [{"name": "a", "image": "x"}, {"name": "b"}]}"#).unwrap();
    add(&mut job, None);
    let job: serde_json::Value = Json::of(&job).parse().unwrap();
    assert!(job["env"].is_null() && job["gang"][0]["env"].is_null(), "{job}");
    assert_eq!(job["gang"][1]["env"]["PATH"], env::var("PATH").unwrap());
}
