use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;
use crate::output::print_bytes;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq completions bash > ~/.local/share/bash-completion/completions/fairq")]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "fairq", &mut script);
    print_bytes(&script)
}
