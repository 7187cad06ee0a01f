import concurrent.futures
import datetime
import os
import re
import sys

import fairq
import fairq.joblib
import joblib
import pytest
from helpers import SOURCE, eventually, fail, square


def test_a_command_runs_here_with_this_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = fairq.Client().submit(command="pwd; echo $PATH >&2", gpus=1, time_limit=datetime.timedelta(minutes=1))
    assert job.wait()["state"] == "succeeded" and job.status()["time_limit"] == 60
    assert (job.logs(), job.logs(stream="stderr")) == (f"{tmp_path}\n", f"{os.environ['PATH']}\n")
    again = job.rerun(command="echo one; sleep 0.2; echo two", key="again")
    assert "".join(again.follow()) == "one\ntwo\n" and fairq.Client().job("again").id == again.id


def test_files_go_up_and_come_back(project):
    project.write("app/run.sh", "mkdir out; cat in/word > out/word; echo $FAIRQ_TASK_INDEX > $FAIRQ_RESULT_FILE")
    project.write("app/words/word", "hello")
    (project.folder / "app/in").symlink_to("words")
    job = fairq.Client().submit(command="sh run.sh", files=project.folder / "app", array=range(2, 6, 2), collect="out")
    job.wait()
    assert job.results() == [2, 4]
    got = project.folder / "got"
    assert job.get(got) == [got / "2/out/word", got / "4/out/word"] and (got / "4/out/word").read_text() == "hello"
    with pytest.raises(FileExistsError):
        job.get(got)
    assert job.get(got / "2", task=2, force=True) == [got / "2/out/word"]


def test_a_job_is_steered(tmp_path):
    client = fairq.Client()
    command = "trap 'exit 3' USR1; echo up $FAIRQ_ATTEMPT; while :; do sleep 0.05; done"
    job, after = client.submit_all(
        [{"name": "a", "command": command, "cpus": 99}, {"command": "true", "after": [{"name": "a"}]}]
    )
    assert "no_fit" in job.why() and client.dry_run(command="true", cpus=99)["reasons"][0]["code"] == "no_fit"
    with pytest.raises(concurrent.futures.TimeoutError):
        job.wait(0.05)
    job.update(cpus=1)
    eventually(lambda: job.state == "running")
    [beside] = job.exec("echo beside")
    assert "".join(job.follow(beside)) == "beside\n"
    job.requeue()
    eventually(lambda: job.logs() == "up 2\n")
    job.signal("USR1")
    assert (job.wait()["tasks"][0]["exit_code"], after.wait()["state"]) == (3, "cancelled")
    assert job.retry()["state"] != "failed" and job.cancel() and job.wait()["state"] == "cancelled"


def test_secrets_schedules_and_the_cluster():
    client = fairq.Client()
    client.set_secret("TOKEN", "sesame")
    assert fairq.Executor(secrets=["TOKEN"]).submit(os.getenv, "TOKEN").result() == "sesame"
    assert [secret["name"] for secret in client.secrets()] == ["TOKEN"]
    client.remove_secret("TOKEN")

    seq = client.request("snapshot", limit=1)["seq"]
    client.add_schedule("leap", "0 0 29 2 *", {"command": "true", "name": "leaping"}, timezone="UTC")
    client.pause_schedule("leap")
    assert client.schedules()[0]["paused"]
    client.resume_schedule("leap")
    client.run_schedule("leap")
    client.remove_schedule("leap")
    assert [event["name"] for event in client.events(seq) if event["type"] == "job.submitted"] == ["leaping"]

    client.drain("dev-1")
    assert client.workers()[0]["state"] == "draining"
    client.resume("dev-1")
    start = datetime.datetime(2099, 1, 1, tzinfo=datetime.timezone.utc)
    kept = client.add_reservation("far", "ana", start, duration=datetime.timedelta(hours=1), hosts=["dev-1"])
    assert (kept["until"], client.reservations()[0]["users"]) == ("2099-01-01T01:00:00.000Z", ["ana"])
    client.remove_reservation("far")
    assert client.reservations() == []
    client.set_resource("licence", 2)
    assert client.summary()["resources"]["licence"]["total"] == 2
    with pytest.raises(fairq.Refused, match="line 1"):
        client.apply_config("nonsense", dry_run=True)
    with pytest.raises(fairq.Refused):
        client.submit(command="true", gpus="many")
    assert next(client.rejected())["error"]["field"] == "gpus" and client.config()["files_delay"]
    assert client.queues()[0]["name"] == "default" and client.users() and client.channels() == []
    assert sum(row["jobs"] for row in client.usage(datetime.date(2020, 1, 1))) > 0


def test_each_operation_of_the_command_line_has_a_method():
    operations = set(re.findall(r'^    \w+ = "(\w+)"', (SOURCE / "common/src/api/op.rs").read_text(), re.MULTILINE))
    of_programs, renamed = {"ping", "place", "bookings", "snapshot", "timeline"}, {"files"}
    assert len(operations) > 30 and operations - of_programs - renamed <= {*dir(fairq.Client), *dir(fairq.Job)}


def test_the_config_file_names_the_cluster_however_it_is_saved(project, cluster):
    settings = (cluster / "fairq/dev.toml").read_text()
    (project.folder / "config.toml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    project.environment |= {"FAIRQ_CONFIG": "config.toml", "XDG_STATE_HOME": str(project.folder)}
    assert project.run("import fairq\nprint(len(fairq.Client().workers()))") == "1\n"


def test_a_command_in_the_cluster_submits_through_its_socket(project):
    project.write("inner.py", "import fairq\nprint(fairq.Executor().submit(abs, -4).result())")
    variables = {"PYTHONPATH": project.environment["PYTHONPATH"], "HOME": project.folder}
    job = fairq.Client().submit(command=[sys.executable, "inner.py"], cwd=project.folder, env=variables, user="ana")
    job.wait()
    assert job.logs() == "4\n" and next(fairq.Client().jobs())["user"] == "ana"


def test_joblib():
    with joblib.parallel_config(backend="fairq", gpu_memory="1GiB"):
        assert joblib.Parallel()(joblib.delayed(square)(n) for n in range(300)) == [n * n for n in range(300)]
        assert joblib.Parallel(2)([joblib.delayed(os.getenv)("FAIRQ_GPU_MEMORY")]) == [str(1 << 30)]
        with pytest.raises(ValueError, match="no"):
            joblib.Parallel()(joblib.delayed(fail)("no") for _ in range(3))
        with pytest.raises(TypeError, match="generator"):
            joblib.Parallel(2, batch_size=1)(joblib.delayed(id)(n if n < 20 else (n for n in [])) for n in range(21))
