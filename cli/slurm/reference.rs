//! Writes the manual's tables of options and fields.

use std::fmt::Write;

use super::getopt::{Entry, Fate};
use super::look::{accounts, sacct, scancel, scontrol, sinfo, squeue};
use super::submit::options;

fn table(title: &str, entries: &[Entry], after: &str) -> String {
    let mut text = format!("\n## {title}\n\n| Options | What becomes of them |\n|---|---|\n");
    for alike in entries.chunk_by(|a, b| a.1 == b.1) {
        let options = alike
            .iter()
            .flat_map(|(all, _)| all.split(", "))
            .map(|it| format!("`{}`", it.trim_end_matches(['=', '[', ']'])));
        let fate = match alike[0].1 {
            Fate::Honoured("") => "honoured".into(),
            Fate::Honoured(words) => format!("honoured: {words}"),
            fate => fate.to_string(),
        };
        writeln!(text, "| {} | {fate} |", Vec::from_iter(options).join(", ")).unwrap();
    }
    if after.is_empty() { text } else { format!("{text}\n{after}.\n") }
}

fn fields(names: impl Iterator<Item = (char, &'static str)>) -> String {
    let write =
        |(letter, name): (char, &str)| if letter == ' ' { format!("`{name}`") } else { format!("`%{letter} {name}`") };
    format!("Its fields are {}", Vec::from_iter(names.map(write)).join(", "))
}

#[test]
fn the_reference_has_every_option() {
    let variables = Vec::from_iter(options::VARIABLES.iter().map(|(name, _)| format!("`{name}`"))).join(", ");
    let tables = [
        table("sbatch, srun and salloc", options::OF_ALL, ""),
        table("sbatch", options::OF_SBATCH, &format!("It reads these variables, after `SBATCH_`: {variables}")),
        table("srun", options::OF_SRUN, ""),
        table("salloc", options::OF_SALLOC, ""),
        table("squeue", squeue::OPTIONS, &fields(squeue::FIELDS.iter().map(|it| (it.0, it.1)))),
        table("sacct", sacct::OPTIONS, &fields(sacct::FIELDS.iter().map(|it| (' ', it.0)))),
        table("scancel", scancel::OPTIONS, ""),
        table("scontrol", scontrol::OPTIONS, &format!("It has {}", scontrol::COMMANDS)),
        table("sinfo", sinfo::OPTIONS, &fields(sinfo::FIELDS.iter().map(|it| (it.0, it.1)))),
        table("sacctmgr", accounts::OF_SACCTMGR, "It has only `list user` and `list associations`"),
        table("sshare", accounts::OF_SSHARE, ""),
    ];
    crate::reference::assert_page_ends_with("slurm-options.md", &tables.concat());
}
