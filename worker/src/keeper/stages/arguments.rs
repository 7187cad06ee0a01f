//! The stage that completes a task's command line: a script's arguments, and the values of `expand`.

use fairq_common::Reason;
use fairq_common::protocol::{Call, End};
use fairq_common::reason::Code;
use fairq_common::spec::{Expanded, Program, Template};

use super::{Launch, SHELL};
use crate::keeper::workspace::Workspace;

pub fn add(_: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let spec = &launch.leg.spec;
    if let Program::Shell(_) = spec.program {
        launch.argv = vec![SHELL.into(), "-c".into()];
    }
    match (launch.call.filter(|_| spec.expand), &spec.program) {
        (Some(Call(index, _, input)), _) => {
            let Expanded { words, variables } = Template::of(spec)
                .expand(*index, input.as_ref())
                .map_err(|cause| End::Failed(Reason::new(Code::SpawnFailed, format!("the task {cause}"))))?;
            launch.argv.extend(words);
            launch.values = variables;
        }
        (None, Program::Shell(line)) => launch.argv.push(line.to_string()),
        (None, Program::Argv(argv)) => launch.argv = argv.to_vec(),
        (None, Program::Script(_) | Program::Function(_)) => launch.argv.extend_from_slice(&spec.args),
    }
    Ok(())
}
