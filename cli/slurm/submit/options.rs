//! What becomes of each option of `sbatch`, `srun` and `salloc`. The manual's tables are made from these.

use crate::slurm::getopt::Fate::{Honoured, Refused, Stored};
use crate::slurm::getopt::{Entry, Parser, YES};

pub const OF_ALL: &[Entry] = &[
    ("-J --job-name=, -D --chdir=, -t --time=, -b --begin=, -H --hold, --signal=, -Q --quiet", YES),
    ("-n --ntasks=, --ntasks-per-node --tasks-per-node=, --ntasks-per-gpu=, -c --cpus-per-task=, --cpus-per-gpu=", YES),
    ("--mincpus=, -O --overcommit, --mem=, --mem-per-cpu=, --mem-per-gpu=, --gpus-per-node=, --gpus-per-task=", YES),
    ("-N --nodes=", Honoured("of a range, the fewest that can hold the tasks")),
    ("-G --gpus=", Honoured("each node books the same number, so an uneven total is rounded up")),
    ("--gres=", Honoured("`gpu`, whose type is a `gpu_model`; any other is a resource of each worker")),
    ("-L --licenses=", Honoured("resources of the cluster")),
    ("-p --partition=", Honoured("one queue")),
    ("-d --dependency=", Honoured("but no `?`, no `+TIME`, and no single element of an array")),
    ("-C --constraint=", Honoured("a feature is a label's name, value or `name:value`, or a word of a card's model")),
    ("-w --nodelist=, -x --exclude=", Honoured("a job can't name fewer nodes than it needs")),
    ("--exclusive[=]", Honoured("all cores and cards, on workers of one size")),
    ("--nice[=], --priority=", Honoured("the `priority` among your own jobs")),
    ("-m --distribution=", Honoured("`block` or `cyclic` among nodes")),
    ("-A --account=, -q --qos=, --comment=, --wckey=, -M --clusters --cluster=, -v --verbose", Stored("")),
    ("--mail-type=, --mail-user=", Stored("fairq tells [channels](notifications.md), and no address that a job names")),
    (
        "--hint=, --threads-per-core=, --ntasks-per-core=, --ntasks-per-socket=, --sockets-per-node=, --cores-per-socket=, \
         --mem-bind=, --gpu-bind=, --gres-flags=, --cpu-freq=, --gpu-freq=, -B --extra-node-info=",
        Stored("tasks are not bound to parts of a node"),
    ),
    (
        "--time-min=, --tmp=, --switches=, --contiguous, --prefer=, --spread-job, --use-min-nodes, -s --oversubscribe, \
         --network=, --profile=, --acctg-freq=, --propagate[=], --wait-all-nodes=",
        Stored("fairq has nothing like it"),
    ),
    ("--reservation=", Honoured("one that `fairq reserve` has made")),
    ("--deadline=", Refused("nothing would remove the job at that time; use --time")),
    ("-k --no-kill[=]", Refused("a job ends when one of its nodes is lost")),
    ("--uid=, --gid=", Refused("a job is its submitter's")),
    ("--container=, --container-image=", Refused("use `fairq submit --image`, or start the container in the script")),
    ("--gpus-per-socket=, -S --core-spec=, --thread-spec=", Refused("fairq books no sockets or system cores")),
    ("--bb=, --bbf=, --reboot, --x11[=], -F --nodefile=", Refused("fairq has nothing like it")),
];

const FILES: Entry = ("-o --output=, -e --error=, -i --input=, --open-mode=, --export=", YES);

pub const OF_SBATCH: &[Entry] = &[
    FILES,
    ("--wrap=, --parsable, -W --wait, --test-only, --requeue, --no-requeue, --ignore-pbs", YES),
    ("-a --array=", Honoured("indices below 1,000,000; up to 1,000 elements if each has several nodes")),
    ("--kill-on-invalid-dep=", Honoured("only `yes`, which always holds")),
    ("--get-user-env[=], --export-file=", Refused("use --export, or `#!/bin/bash -l`")),
];

pub const OF_SRUN: &[Entry] = &[
    FILES,
    ("-l --label, -u --unbuffered, -K --kill-on-bad-exit[=], -W --wait=, -r --relative=, --exact, --overlap", YES),
    ("--jobid=, --pty, -I --immediate[=], -X --disable-status, --quit-on-interrupt", YES),
    ("--cpu-bind --cpu_bind=", Honoured("`none`; any other gives a warning, since tasks are not bound")),
    ("--mpi=", Honoured("only `none`; there is no PMI, so start MPI programs with `mpirun`")),
    ("--multi-prog, --het-group=", Refused("a step runs one program")),
    (
        "--bcast[=], --prolog=, --epilog=, --task-prolog=, --task-epilog=, -E --preserve-env",
        Refused("do that in the script"),
    ),
];

pub const OF_SALLOC: &[Entry] = &[
    ("-I --immediate[=], --no-bell", YES),
    ("--no-shell", Refused("an allocation ends with its salloc; submit `sleep` with sbatch, and use `srun --jobid`")),
];

/// The options that a variable can give, after `SBATCH_` or `SALLOC_`.
pub const VARIABLES: &[(&str, &str)] = &[
    ("ACCOUNT", "account"),
    ("CLUSTERS", "clusters"),
    ("CONSTRAINT", "constraint"),
    ("CPUS_PER_GPU", "cpus-per-gpu"),
    ("EXCLUSIVE", "exclusive"),
    ("GPUS", "gpus"),
    ("GPUS_PER_NODE", "gpus-per-node"),
    ("GPUS_PER_TASK", "gpus-per-task"),
    ("GRES", "gres"),
    ("MEM_PER_CPU", "mem-per-cpu"),
    ("MEM_PER_GPU", "mem-per-gpu"),
    ("MEM_PER_NODE", "mem"),
    ("PARTITION", "partition"),
    ("QOS", "qos"),
    ("RESERVATION", "reservation"),
    ("SIGNAL", "signal"),
    ("TIMELIMIT", "time"),
    ("WCKEY", "wckey"),
    ("JOB_NAME", "job-name"),
    ("ARRAY_INX", "array"),
    ("ERROR", "error"),
    ("EXPORT", "export"),
    ("INPUT", "input"),
    ("NO_REQUEUE", "no-requeue"),
    ("OPEN_MODE", "open-mode"),
    ("OUTPUT", "output"),
    ("REQUEUE", "requeue"),
    ("WAIT", "wait"),
];
/// The first so many of those are not for `sbatch` alone.
pub const SHARED_VARIABLES: usize = 18;

pub fn of_sbatch() -> Parser {
    Parser::new(&[OF_ALL, OF_SBATCH])
}

pub fn of_srun() -> Parser {
    Parser::new(&[OF_ALL, OF_SRUN])
}

pub fn of_salloc() -> Parser {
    Parser::new(&[OF_ALL, OF_SALLOC])
}
