"""Real commands: where they crash or hang, and what a rehearsal may not blame them for."""

import os
import sys
from pathlib import Path

import pytest

from support.containers import no_sandbox
from support.rehearsals import line_of, rehearse, torchrun, write_job
from support.running import run_check, run_cli

RUN = "rehearsal.run"
EPOCHS = """
    loader = DataLoader(rows(16 * 5005), batch_size=16, shuffle=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)
    for epoch in range(90):
        for batch in loader:
            train_step(batch)
        scheduler.step()
        if (epoch + 1) % 10 == 0:
            torch.save({{"scheduler": {name}.state_dict()}}, "best.pt")
    print("done")
"""


def only_run(*flags, **more):
    run = rehearse(*flags, select=RUN, **more)
    return run, run.result(RUN)


def test_a_typo_in_the_save_of_epoch_10():
    write_job(EPOCHS.format(name="lr_scheduler"))
    run, result = only_run()
    assert (run.exit_code, result["status"]) == (1, "fail")
    assert result["subject"] == line_of("lr_scheduler.state_dict")
    assert "at its first save, in epoch 10 (after step 50,050, about" in result["summary"]
    assert "Did you mean: 'scheduler'?" in run.text
    data = result["data"]
    assert (data["total_steps"], data["reached"]) == (450_450, ["train", "last-batch"])
    assert data["seconds_to_finish"] == pytest.approx(450_450 * data["step_seconds"])
    assert data["peak_bytes"] > 2**27
    assert run.report["notes"] == [f"not reached: the end ({line_of('done')})"]


def test_its_twin_runs_to_the_end_and_no_file_changes():
    write_job(EPOCHS.format(name="scheduler"))
    Path("best.pt").write_text("the real one")
    run, result = only_run("-v")
    assert (run.exit_code, result["status"], run.report["notes"]) == (0, "pass", [])
    assert result["data"]["reached"] == ["train", "last-batch", "save", "end"]
    assert result["data"]["steps"] < 25
    assert "| done" in run.text
    assert (Path("best.pt").read_text(), sorted(os.listdir())) == (
        "the real one",
        ["best.pt", "train.py"],
    )


def test_a_last_batch_of_one_row_gets_its_cause_under_a_shell_script_that_replaces_the_path():
    write_job(
        """
        model = nn.Sequential(nn.BatchNorm1d(8), model)
        for batch in DataLoader(rows(16 * 9000 + 1), batch_size=16):
            train_step(batch)
        """,
        path="src/job/__main__.py",
    )
    Path("train.sh").write_text("export PYTHONPATH=elsewhere\nPYTHONPATH=src python -m job\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    _, result = only_run(command=["bash", "train.sh"], env={"PATH": path})
    assert "on the last batch, which has 1 row" in result["summary"]
    assert "drop_last" in result["fix"]


def test_hydra_does_not_hide_the_crash_and_no_secret_is_shown():
    write_job("""
        import hydra
        os.environ["SERVICE_TOKEN"] = "a8Fq" + "0zLm3Xw7Rt"
        @hydra.main(version_base=None)
        def main(config):
            for step in range(10**6):
                train_step()
            print("logging in with", os.environ["SERVICE_TOKEN"])
            raise ConnectionAbortedError(os.environ["SERVICE_TOKEN"])
        main()
    """)
    run, result = only_run("-v")
    assert (result["status"], result["subject"]) == ("fail", line_of("raise Connection"))
    assert "after its training loop" in result["summary"]
    assert "logging in with" in run.text
    assert "a8Fq0zLm3Xw7Rt" not in f"{run.text}{run.report}"


@pytest.mark.parametrize(
    ("end", "steps", "status"),
    [
        pytest.param("print(losses[5000])", 10**6, "warn", id="too-long-to-run-whole"),
        pytest.param("print(losses[50])", 100, "pass", id="short-enough", marks=pytest.mark.slow),
        pytest.param("print(losses[100])", 100, "fail", id="a-real-crash", marks=pytest.mark.slow),
        pytest.param("torch.load('step-7000.pt')", 9000, "pass", id="a-skipped-save"),
        pytest.param(
            "print(sorted(os.listdir())[20])",
            50_000,
            "pass",
            id="many-saves",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "assert model.bias.abs().max() > 9",
            10**6,
            "warn",
            id="trained-weights",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "if loss > 1e-9: sys.exit('bad')", 10**6, "warn", id="an-exit", marks=pytest.mark.slow
        ),
        pytest.param(
            "optimizer.param_groups[1]", 10**6, "fail", id="no-group", marks=pytest.mark.slow
        ),
        pytest.param("assert loss < 1e-9", 10**6, "warn", id="a-gate", marks=pytest.mark.slow),
        pytest.param(
            "open('logs/end.txt', 'w')", 10**6, "fail", id="no-folder", marks=pytest.mark.slow
        ),
    ],
)
def test_a_crash_that_skipping_could_explain_is_tried_again_or_only_warns(end, steps, status):
    write_job(f"""
        losses = {{}}
        for step in range({steps}):
            losses[step] = loss = train_step()
            if step % 1000 == 0:
                torch.save(model.state_dict(), f"step-{{step}}.pt")
        {end}
    """)
    run, result = only_run("--budget", "15")
    assert result["status"] == status, run.text
    assert (status == "warn") == any("crashed at train.py" in note for note in run.report["notes"])


@pytest.mark.slow
def test_a_long_evaluation_is_cut_and_still_meets_its_last_batch():
    write_job("""
        for step in range(1000):
            train_step()
        model.eval()
        for x, y in DataLoader(rows(16 * 2000 + 1), batch_size=16):
            time.sleep(0.05)
            model(x).squeeze().argmax(1)
    """)
    _, result = only_run()
    assert "evaluation" in result["summary"]
    assert result["subject"] == line_of("squeeze")


@pytest.mark.slow
def test_a_crash_is_not_hidden_by_the_last_line_of_its_shell_script():
    write_job("for step in range(10**6):\n    train_step()\nprint(loss)")
    Path("optional.py").write_text("import not_installed")
    lines = [f"{sys.executable} optional.py || true", f"{sys.executable} train.py", "echo done"]
    Path("job.sh").write_text("\n".join(lines))
    run, result = only_run(command=["bash", "job.sh"])
    assert (result["status"], result["subject"]) == ("fail", line_of("print(loss)"))
    assert "exit with code 0" in run.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "line"),
    [
        pytest.param("if step == 9000: optimizer.stop()", "fail", "stop()", id="ends-training"),
        pytest.param("folder = 'absent'", "warn", "torch.save", id="loses-every-save"),
        pytest.param("if step == 9000: raise Enough", "pass", None, id="healthy"),
    ],
)
def test_an_error_that_the_job_catches_and_logs(fault, status, line):
    write_job(f"""
        class Enough(Exception): ...
        folder = "."
        try:
            for step in range(1, 10**6):
                train_step()
                {fault}
                try:
                    1 / (step % 2)
                except Exception:
                    print("a bad batch is passed over")
                if step % 5000 == 0:
                    try:
                        torch.save(model.state_dict(), f"{{folder}}/last.pt")
                    except Exception as error:
                        print(error)
        except Exception as error:
            print(error)
    """)
    run, result = only_run()
    assert (result["status"], result["subject"]) == (status, line and line_of(line)), run.text


@pytest.mark.slow
@pytest.mark.parametrize(("batches", "status"), [(700, "fail"), (10**12, "pass")])
def test_a_stream_that_runs_out_before_the_last_step(batches, status):
    write_job(f"""
        batch = rows(16).tensors
        stream = (batch for _ in iter(itertools.count().__next__, {batches}))
        class Shards(IterableDataset):
            def __iter__(self):
                return stream
        loader = iter(DataLoader(Shards(), batch_size=None))
        for step in range(10**9):
            train_step(next(loader))
    """)
    run, result = only_run()
    assert (result["status"], "not read" in run.text) == (status, status == "pass"), run.text


@pytest.mark.slow
def test_a_doubtful_crash_that_comes_early_is_confirmed_with_real_steps():
    write_job("""
        losses = {}
        for step in range(10**9):
            losses[step] = train_step()
            if step == 50:
                print(losses[step + 1])
    """)
    run, result = only_run()
    assert (result["status"], result["data"]["steps"]) == ("fail", 51), run.text


@pytest.mark.slow
def test_the_agent_gets_past_a_command_that_replaces_the_path(overlay):
    write_job("for step in range(10**9):\n    train_step()")
    command = ["env", "PYTHONPATH=src", overlay.python, "train.py"]
    run, result = only_run("--timeout", "60", command=command)
    assert result["data"]["total_steps"] == 10**9, run.text
    assert not list(Path(overlay.python).parents[1].rglob("trainworthy-agent.pth"))


def test_a_loop_with_no_end_uses_up_the_budget_and_warns():
    write_job("while time.time() > 0:\n    train_step()\nprint('done')\n\n")
    run, result = only_run("--budget", "1")
    assert (run.exit_code, result["status"], result["data"]["reached"]) == (0, "warn", ["train"])
    assert run.report["notes"] == [f"not reached: the end ({line_of('done')})"]
    assert result["fix"].startswith("give the job a last step")


@pytest.mark.parametrize(
    ("asked", "status"),
    [
        pytest.param("--time=30", "warn", id="too-short"),
        pytest.param("--time=9999-0", "pass", id="enough", marks=pytest.mark.slow),
        pytest.param("--time=30 --gres=gpu:1", "pass", id="login-node", marks=pytest.mark.slow),
    ],
)
def test_a_job_that_outlasts_its_time_limit_warns(asked, status):
    write_job("for step in range(10**9):\n    train_step()")
    Path("job.sh").write_text(f"#!/bin/bash\n#SBATCH {asked}\nsrun {sys.executable} train.py\n")
    run = run_check("rehearse", "--select", RUN, "--from", "job.sh")
    (result,) = (each for each in run.report["results"] if each["id"] == RUN)
    assert result["status"] == status, run.text
    assert ("limit of 30 minutes" in result["summary"]) == (status == "warn")


def test_a_loader_that_never_yields_is_incomplete_and_says_where_it_stands():
    write_job("""
        import glob
        class Shards(IterableDataset):
            def __iter__(self):
                paths = glob.glob("shards/*.bin")
                while True: yield from paths
        for batch in DataLoader(Shards()):
            train_step(batch)
    """)
    run, result = only_run("--timeout", "3")
    assert (run.exit_code, result["subject"]) == (3, line_of("while True"))
    assert "no files match shards/*.bin" in run.text
    assert "runs, but has taken no training step" in result["summary"]


def test_a_save_by_the_clock_is_run_when_the_real_job_would():
    write_job("""
        from datetime import datetime, timedelta
        last, started = time.time(), datetime.now()
        for step in range(10**9):
            train_step()
            if time.time() - last > 10**12:  # after the job's end
                torch.save(never, "never.pt")
            if datetime.now() - started > timedelta(minutes=10):
                torch.save(model.state_dict(), "early.pt")
            minutes = (time.time() - last) / 60
            if minutes > 90:
                torch.save(model.state_dicts(), "late.pt")
    """)
    run, result = only_run()
    assert (result["status"], result["subject"]) == ("fail", line_of("late.pt")), run.text
    assert "save" in result["data"]["reached"]
    seconds_in = result["data"]["step"] * result["data"]["step_seconds"]
    assert 90 * 60 / 20 < seconds_in < 90 * 60 * 20  # steps this short are timed roughly


@pytest.mark.slow
def test_each_way_to_name_a_step_is_reached():
    write_job("""
        import numpy as np
        from omegaconf import OmegaConf
        many, rates = set(range(5000, 900_000, 500)), {7777: 0.01}
        config, seen = OmegaConf.create({"at": [4000]}), []
        for step in range(10**6):
            train_step()
            if step in np.array([1000]) or step in [10**6 * 0.002] or step in config.at:
                seen += [step]
            if step in range(3000, 3100) or step in many:
                seen += [step]
            match step:
                case 6543 | 6789:
                    seen += [step]
            if rates.get(step):
                seen += [step]
        assert {1000, 2000, 3000, 4000, 5000, 6543, 6789, 7777} <= set(seen), seen
    """)
    run, result = only_run()
    assert (result["status"], result["data"]["steps"] < 100) == ("pass", True), run.text


@pytest.mark.slow
def test_a_loop_that_ends_on_a_quotient_skips_to_its_end():
    write_job("""
        batches = 0
        while batches // 4 < 4_000_000 // 4:
            train_step()
            batches += 4
    """)
    run, result = only_run()
    assert (result["status"], result["data"]["total_steps"]) == ("pass", 10**6), run.text


def test_each_way_to_write_an_interval_is_reached_or_named():
    write_job("""
        from collections import namedtuple
        state, ticks, seen = namedtuple("State", "step")(0), itertools.count(1), []
        for epoch in range(10**6):
            train_step()
            state = state._replace(step=state.step + 1)
            phase = state.step % 1111
            if phase == 0:
                seen += [state.step]
            if epoch // 3000 > (epoch - 1) // 3000 or any(epoch == n for n in (4567, 7654)):
                seen += [epoch]
            if next(ticks) % 5000 == 0:  # no skip moves this
                seen += [-1]
        assert {1111, 3000, 4567, 7654} <= set(seen), seen
    """)
    run, result = only_run()
    assert result["status"] == "pass", run.text
    missed = f"not reached: what is due at intervals ({line_of('no skip moves')})"
    assert result["data"]["notes"] == [missed]


@pytest.mark.parametrize(
    "line",
    [
        "history[step] = cost.item()",
        pytest.param("cost = cost * [1.0, 0.5][step // 4_000_000]", marks=pytest.mark.slow),
    ],
)
def test_a_table_that_is_too_short_for_the_run_is_no_fault_of_skipping(line):
    write_job(f"""
        history = torch.zeros(5_000_000)
        for step in range(10**7):
            x, y = rows(16).tensors
            cost = F.cross_entropy(model(x), y)
            {line}
            optimizer.zero_grad()
            cost.backward()
            optimizer.step()
    """)
    run, result = only_run()
    assert (result["status"], result["subject"]) == ("fail", line_of(line)), run.text


COPIES = """
import subprocess
for step in range(10**6):
    train_step()
    if step % 5000 == 4999:
        {command}  # here
        torch.save(model.state_dict(), f"{{step}}.pt")
"""


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ('os.system("cp train.py absent/copy.py")', "since absent does not exist"),
        pytest.param(
            'subprocess.run(["cp", "-f", "last.pt", "best.pt"])',
            "since last.pt does not exist",
            marks=pytest.mark.slow,
        ),
        ('os.system("mv 4999.pt previous.pt")', None),
        pytest.param(
            'subprocess.call(f"mv {step - 10000}.pt old.pt", shell=True)',
            None,
            marks=pytest.mark.slow,
        ),
        pytest.param('os.system("absent-nvidia-smi")', None, marks=pytest.mark.slow),
        pytest.param('__import__("pickle").dumps(os.system)', None, marks=pytest.mark.slow),
    ],
    ids=["no-folder", "no-source", "fails-once", "of-a-skipped-step", "no-copy", "pickled"],
)
def test_a_copy_by_a_command_whose_failure_goes_unheard(command, reason):
    write_job(COPIES.format(command=command))
    run, result = only_run()
    assert result["status"] == ("warn" if reason else "pass"), run.text
    if reason:
        assert result["summary"].startswith("A save would fail (after step 5,000")
        assert (result["subject"], reason in run.text) == (line_of("# here"), True)


@pytest.mark.parametrize(
    ("patience", "is_reached"), [(10**9, False), pytest.param(0, True, marks=pytest.mark.slow)]
)
def test_early_stopping_is_named_unless_it_was_reached(patience, is_reached):
    write_job(f"""
        class Stopper:
            def __call__(self, loss):
                return loss > {patience}
        early_stop = Stopper()
        for step in range(10**6):
            if early_stop(train_step()):
                print("stopping")
                break
    """)
    run, result = only_run()
    note = f"not reached: early stopping ({line_of('if early_stop')})"
    assert (result["status"], note in result["data"]["notes"]) == ("pass", not is_reached)
    assert ("early stopping" in run.text) is not is_reached


BACKGROUND = """
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
pool = ThreadPoolExecutor()
for step in range(10**6):
    train_step()
    if step % 5000 == 4999:
        work = torch.save, model.state_dict(), f"{folder}/{{step}}.pt"
        {start}  # here
"""


@pytest.mark.parametrize(
    ("start", "folder", "status"),
    [
        pytest.param("pool.submit(*work)", "absent", "warn", id="future"),
        pytest.param(
            "Thread(None, work[0], args=work[1:]).start()",
            "absent",
            "warn",
            id="thread",
            marks=pytest.mark.slow,
        ),
        pytest.param("pool.submit(*work)", ".", "pass", id="healthy"),
    ],
)
def test_a_save_that_fails_in_the_background(start, folder, status):
    write_job(BACKGROUND.format(start=start, folder=folder))
    run, result = only_run()
    assert result["status"] == status, run.text
    if status == "warn":
        assert result["summary"].startswith("A save would fail (after step 5,000")
        assert result["subject"] == line_of("# here")


@pytest.mark.slow
def test_a_hang_names_the_thread_that_died():
    write_job("""
        import queue, threading
        batches = queue.Queue()
        def feed():
            batches.put(rows(16).tensors)
            batches.put(open("absent.bin"))
        threading.Thread(target=feed).start()
        while True:
            train_step(batches.get())
    """)
    run, result = only_run("--timeout", "3")
    assert (result["status"], result["subject"]) == ("error", line_of("batches.get")), run.text
    assert f"A thread has died at {line_of('absent.bin')}" in run.text


def test_a_segfault_is_named_with_its_line():
    write_job("""
        import ctypes
        for step in range(10**6):
            train_step()
            if step % 5000 == 4999:
                ctypes.string_at(0)
    """)
    run, result = only_run()
    assert (result["status"], result["subject"]) == ("fail", line_of("string_at")), run.text
    assert "killed by SIGSEGV while it runs (after step 5,000" in result["summary"]


@pytest.mark.slow
def test_a_sharded_save_on_one_rank_is_blamed_and_not_the_rank_that_lost_its_peer():
    write_job("""
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        model = fully_shard(nn.Linear(8, 2), mesh=dist.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(10**6):
            train_step()
            if dist.get_rank() == 0 and step % 5000 == 4999:
                dcp.save(model.state_dict(), checkpoint_id="out")
    """)
    run, result = only_run(command=torchrun())
    assert (result["status"], result["subject"]) == ("fail", line_of("dcp.save")), run.text
    assert "same collectives" in result["fix"]


def test_ranks_that_wait_at_different_collectives_are_named_with_their_lines():
    write_job("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(10**6):
            train_step()
            if dist.get_rank() == 0 and step % 5000 == 4999:
                dist.all_reduce(torch.ones(1))
        dist.barrier()
    """)
    run, result = only_run(command=torchrun())
    assert (result["status"], "hang" in result["summary"]) == ("fail", True), run.text
    assert f"rank 0 waits in all_reduce at {line_of('all_reduce')}" in run.text
    assert f"rank 1 waits in barrier at {line_of('barrier')}" in run.text
    assert "after step 5,000" in result["summary"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alone", "fix"),
    [("dist.barrier()", "the same collectives"), ("model(torch.ones(2, 8))", "unwrapped model")],
)
def test_a_hang_is_blamed_on_what_the_main_rank_does_alone(alone, fix):
    write_job(f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(8), model))
        for step in range(1, 10**6):
            train_step()
            if dist.get_rank() == 0 and step % 1000 == 0:
                {alone}  # alone
            {"dist.barrier()" if "model" in alone else "pass"}
    """)
    run, result = only_run(command=torchrun())
    assert (result["subject"], fix in result["fix"]) == (line_of("# alone"), True), run.text
    assert "after step 1,000" in result["summary"]


@pytest.mark.slow
def test_of_spawned_ranks_the_first_cause_is_reported():
    write_job("""
        import torch.distributed as dist
        def work(rank):
            global model
            dist.init_process_group("gloo", "tcp://127.0.0.1:29518", rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(model)
            for step in range(10**6):
                train_step()
                if step == 70_000 and rank:
                    {}["missing"]
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    _, result = only_run()
    assert (result["subject"], result["data"]["rank"]) == (line_of("missing"), 1)
    assert "after step 70,001" in result["summary"]


@pytest.mark.slow
def test_a_loop_inside_an_installed_package_skips_too(overlay):
    overlay.write(
        "fitter.py", "def fit(step, count):\n    for _ in range(count):\n        step()\n"
    )
    write_job("import fitter\nfitter.fit(train_step, 10**8)")
    _, result = only_run(command=[overlay.python, "train.py"])
    assert (result["status"], result["data"]["total_steps"]) == ("pass", 10**8)


def test_a_fault_in_the_agent_is_our_error_and_not_the_jobs_failure():
    write_job("""
        sys.modules["_trainworthy_agent.skip.loops"].Loop.end_iteration = None
        for step in range(5):
            train_step()
    """)
    run, result = only_run()
    assert (run.exit_code, result["status"]) == (3, "error")
    assert "trainworthy's agent" in result["summary"]


def test_a_command_that_does_not_train_is_incomplete_and_its_own_sitecustomize_runs(bare):
    bare.write("sitecustomize.py", "import builtins; builtins.SITE = 'its own'")
    write_job(
        "import sys\nprint(SITE, 'trainworthy' in sys.modules, __name__, __file__)", header=""
    )
    run, result = only_run("-v", command=[bare.python, "train.py"])
    assert (run.exit_code, "no training step was seen" in result["summary"]) == (3, True)
    assert f"| its own False __main__ {Path('train.py').absolute()}" in run.text


def test_with_no_sandbox_to_be_had_nothing_runs_unless_asked(bare):
    write_job("open('ran', 'w')", header="")
    command = [bare.python, "train.py"]
    run, result = only_run(command=command, prefix=no_sandbox())
    assert (run.exit_code, os.path.exists("ran")) == (3, False)
    assert "--no-sandbox" in result["fix"]
    assert "the script was not run" in run.report["notes"]
    only_run("--no-sandbox", command=command, prefix=no_sandbox())
    assert os.path.exists("ran")


def test_a_model_that_is_not_cached_is_incomplete():
    write_job(
        "from huggingface_hub import hf_hub_download as get\nget('acme/none', 'config.json')",
        header="",
    )
    run, result = only_run()
    assert (run.exit_code, "--network" in result["fix"]) == (3, True)


def test_without_a_rehearsal_the_verdict_says_that_the_script_was_not_run():
    write_job("open('ran', 'w')", header="")
    run = run_check("--quick", "--", sys.executable, "train.py")
    assert (run.exit_code, os.path.exists("ran")) == (0, False)
    assert any("not run" in note and "rehearse" in note for note in run.report["notes"])
    assert run.result(RUN)["data"].get("applies", True)
    assert not any("not run" in note for note in run_check("--quick").report["notes"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rehearse", "needs a command"),
        ("rehearse --writable . -- python train.py", "working folder"),
        ("run --rehearse --no-sandbox -- true", "refuses --no-sandbox"),
        ("--budget 5 -- python train.py", "add --rehearse"),
        ("rehearse --quick -- python train.py", "--quick"),
        ("rehearse --resume-args=' -- python train.py", "--resume-args"),
    ],
)
def test_a_wrong_call(words, message):
    write_job("")
    done = run_cli(*words.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("line", ["no-sandbox = true", "writable = ['cache']"])
def test_a_config_file_cannot_make_writes_real(line):
    Path("trainworthy.toml").write_text(line)
    assert run_cli("--quick").returncode == 2


def test_a_missing_module_is_one_failure_with_the_static_checks_fix():
    write_job("import acme_missing", header="")
    run = rehearse(select="rehearsal,imports")
    assert run.ids("fail") == [RUN]
    assert "pip install" in run.result(RUN)["fix"]


def test_the_batch_size_that_was_seen_wakes_the_checks_that_need_one():
    write_job("for batch in DataLoader(rows(80), batch_size=16):\n    train_step(batch)")
    flags = ("--model", "nanochat:layers=1,vocab=256", "--seq-len", "8")
    run = rehearse(*flags, select=None)
    assert run.result("fit.memory")["status"] == "pass", run.text


def test_a_static_finding_that_the_rehearsal_disproves_is_dropped():
    write_job("""
        sys.modules["".join(["acme", "_made"])] = math
        import acme_made
        for step in range(5):
            train_step()
        if "--track" in sys.argv:
            import acme_tracker
    """)
    command = ["--", sys.executable, "train.py"]
    assert run_check("--select", "imports.modules", *command).ids("fail") == ["imports.modules"]
    run = rehearse(select="rehearsal.run,imports.modules")
    assert (run.exit_code, run.result("imports.modules")["status"]) == (0, "pass")


@pytest.mark.parametrize(
    "last_line",
    ["", pytest.param("import acme_absent", marks=pytest.mark.slow)],
    ids=["whole", "crashed"],
)
def test_no_other_check_runs_the_top_level_of_a_local_module(last_line):
    Path("train.log").write_text("of the last run")
    Path("logs.py").write_text(f"open('train.log', 'w').close()\n{last_line}")
    write_job("import logs\nfor step in range(5):\n    train_step()")
    run = rehearse(select="rehearsal.run,imports")
    assert run.ids("fail") == ([RUN] if last_line else [])
    assert ("pip install" in run.text) == bool(last_line)
    assert Path("train.log").read_text() == "of the last run"


@pytest.mark.slow
def test_a_local_file_that_hides_a_standard_module_is_not_hidden_by_the_agent():
    Path("ast.py").write_text("class Node: ...")
    write_job("for step in range(5):\n    train_step()")
    run = rehearse(select="rehearsal.run,imports")
    assert (run.exit_code, "ast.py" in run.text) == (1, True)
