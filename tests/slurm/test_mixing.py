"""Where Slurm's commands meet fairq's own. Run it under on-fairq."""

import json
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def shell(tmp_path):
    def run(lines):
        script = f". {Path(__file__).parent}/helpers.sh\n{lines}"
        return subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True, timeout=240, check=True
        ).stdout

    return run


def test_a_native_job_has_no_variable_of_slurm_even_if_a_script_submits_it(shell):
    printed = shell("job -W -o out <<<'fairq run --export all -- env'; cat out")
    assert "FAIRQ_JOB_ID=" in printed
    assert "\nSLURM_" not in printed


def test_a_batch_job_is_an_ordinary_one(shell):
    status, why = shell("""
job -H -N2 -c2 --mem=1GB --gres=gpu:1 -t 90 -A lab <<<true
fairq --json status $id; fairq why $id | tr '\n' ' '; fairq update $id --release >&2; fairq wait $id >&2""").splitlines()
    job = json.loads(status)["job"]
    assert [job[field] for field in ("nodes", "cpus", "memory", "gpus", "time_limit")] == [2, 2, 1 << 30, 1, 5400]
    assert job["tags"]["account"] == "lab"
    assert "on hold" in why


def test_slurms_commands_show_and_cancel_native_jobs(shell):
    printed = shell("""
id=$(fairq submit --name native --array 0-1 -- sleep 100); running; squeue -h -j $id -o '%j %K %t' | sort
scancel $id; ended; sacct -XnP -j $id -o state""")
    assert printed == "native 0 R\nnative 1 R\nCANCELLED\nCANCELLED\n"


def test_a_step_on_another_node_goes_on_through_a_restart_of_that_worker(shell):
    printed = shell("""
job -N2 <<<"srun -N1 -n1 -w n2 bash -c 'echo before; touch up; soon test -e go; echo after'"
soon test -e up; kill -HUP $N2_PID; soon eval '[ $(grep -c joined $N2_LOG) -gt 1 ]'; touch go; ended; cat slurm-$id.out""")
    assert printed == "before\nafter\n"


def test_install_leaves_another_slurms_commands_alone(shell):
    printed = shell("mkdir bin; echo theirs >bin/srun; fairq slurm install bin 2>&1 || cat bin/*")
    assert "has srun already" in printed
    assert printed.endswith("\ntheirs\n")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("scancel --me ''", "it is empty"),
        ("sbatch --gpus=1 --gres=gpu:2 --wrap true", "--gpus asks for 1"),
        ("sbatch -d afterok:0 --wrap true", "no job id"),
        ("srun -o 0 true", "can't choose a task"),
        ("srun -i 7 cat", "doesn't have"),
        ("salloc -Q --gres=gpu:a100 srun --gres=gpu:v100 true", "did not ask for v100"),
        ("mkdir f; ln -s /dev/full f/0; srun -l -o f/%t echo lost", "can't write the step's output"),
        ("sinfo -t bogus", "Invalid node state"),
        ("scontrol update jobid=1,2 TimeLimit=+5", "one job"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(shell, lines, words):
    assert words in shell(f"if {{ {lines}; }} >out 2>&1; then echo accepted; else cat out; fi")


def test_a_waiting_srun_outlasts_a_resize(shell):
    printed = shell("""
srun -Q -H -J resized echo ran & soon eval 'squeue -h -n resized | grep .'; kill -WINCH $!
scontrol release $(squeue -h -n resized -o %i); wait $!""")
    assert printed == "ran\n"


def test_a_step_on_another_node_goes_on_under_a_new_leader(shell):
    printed = shell("""
job -N2 <<<"srun -N1 -n1 -w n2 bash -c 'echo before; touch up; soon test -e go; echo after'"
soon test -e up; kill -9 $(pgrep -P $N1_PID -f 'fairq.* scheduler'); touch go; soon grep after slurm-$id.out
ended; cat slurm-$id.out""")
    assert printed == "before\nafter\n"


def test_every_cancelled_script_gets_the_line_that_says_so_once(shell):
    printed = shell("""
for round in 1 2 3 4; do
    job -a 1-8 -o out-%A-%a <<<'touch up-$SLURM_ARRAY_JOB_ID-$SLURM_ARRAY_TASK_ID; sleep 100'
    for index in {1..8}; do soon test -e up-$id-$index; done
    scancel $id; ended
done
grep -hc 'CANCELLED AT' out-* || true""")
    assert printed.split() == ["1"] * 32
