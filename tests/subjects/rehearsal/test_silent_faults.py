"""Real jobs that run to their end and learn the wrong thing. Each stages several faults."""

import sys

import pytest

from support.rehearsals import line_of, rehearse, torchrun, write_job


def findings(run):
    return {r["id"]: r for r in run.report["results"] if r["status"] in ("warn", "fail", "error")}


def statuses(run):
    return {name.partition(".")[2]: result["status"] for name, result in findings(run).items()}


def test_kept_gradients_eval_mode_softmax_plain_list_graphs_schedule_and_method():
    write_job("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = [nn.Linear(8, 8)]
                self.drop, self.head = nn.Dropout(0.1), nn.Linear(8, 2)
            def forward(self, x):
                return self.head(self.drop(self.blocks[0](x))).softmax(-1)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30)  # meant for epochs
        loader, held_out, total = DataLoader(rows(1600), 16, shuffle=True), rows(32), 0
        for epoch in range(90):
            for x, y in loader:
                loss = F.cross_entropy(model(x), y)  # the loss
                loss.backward()
                optimizer.step()  # here
                schedule.step()
                total += loss
            model.eval()
            with torch.no_grad():
                model(held_out.tensors[0])
        torch.save({"model": model.state_dict}, "last.pt")
    """)
    run = rehearse()
    assert statuses(run) == {
        **dict.fromkeys(("mode", "loss", "optimizer", "memory", "schedule"), "warn"),
        **dict.fromkeys(("gradients", "checkpoint"), "fail"),
    }, run.text
    found = findings(run)
    assert found["rehearsal.gradients"]["subject"] == line_of("# here")
    assert "From epoch 2 on" in found["rehearsal.mode"]["summary"]
    assert line_of("model.eval()") in found["rehearsal.mode"]["summary"]
    assert found["rehearsal.loss"]["subject"] == line_of("# the loss")
    assert "ModuleList" in found["rehearsal.optimizer"]["fix"]
    assert "of 9,000" in found["rehearsal.schedule"]["summary"]


def test_cleared_too_early_broadcast_negative_rate_and_evaluation_in_train_mode():
    write_job("""
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 5000)
        for step in range(10**6):
            x = torch.randn(16, 8)
            F.mse_loss(model(x), x.sum(1)).backward()
            optimizer.zero_grad()
            optimizer.step()
            schedule.step()
            if step % 1000 == 999:
                with torch.no_grad():
                    model(torch.randn(64, 8))  # here
    """)
    run = rehearse()
    assert statuses(run) == {"weights": "fail", "schedule": "fail", "loss": "warn", "mode": "warn"}
    found = findings(run)
    assert "zero_grad() runs between" in found["rehearsal.weights"]["summary"]
    assert "negative" in found["rehearsal.schedule"]["summary"]
    assert "[16, 1]" in found["rehearsal.loss"]["summary"]
    assert found["rehearsal.mode"]["subject"] == line_of("# here")


def test_cut_graph_lost_micro_batches_late_clip_idle_scheduler_stale_copy_and_growth():
    write_job("""
        import copy
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.head = nn.Linear(8, 8), nn.Linear(8, 2)
            def forward(self, x):
                return self.head(self.encoder(x).detach())
        model = Net()
        best, cache = copy.deepcopy(model), {}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
        for step in range(10_000):
            for micro in range(2):
                x, y = rows(16).tensors
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            cache[step] = torch.ones(2**22)
            if step % 100 == 0 or step % 700 == 0:
                pass
        torch.save(best.state_dict(), "best.pt")
    """)
    run = rehearse()
    names = ("optimizer", "gradients", "schedule", "checkpoint", "memory")
    assert statuses(run) == dict.fromkeys(names, "warn"), run.text
    assert "encoder" in run.result("rehearsal.optimizer")["summary"]
    assert len(run.results("rehearsal.gradients")) == 2
    assert "never stepped" in run.result("rehearsal.schedule")["summary"]
    assert "before training" in run.result("rehearsal.checkpoint")["summary"]
    assert run.result("rehearsal.memory")["data"]["bytes_per_step"] == pytest.approx(2**24, rel=0.1)


def test_batch_as_time_sigmoid_lasting_dropout_scaled_step_and_unlike_images():
    write_job("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn, self.head = nn.GRU(6, 8), nn.Linear(8, 3)
            def forward(self, images):
                x, _ = self.rnn(images[:, 0])  # time
                return self.head(F.dropout(x[:, -1], 0.2)).sigmoid()  # dropout
        def images(count, mean, deviation):
            pixels = (torch.rand(count, 1, 6, 6) - mean) / deviation
            return DataLoader(TensorDataset(pixels, torch.randint(3, (count,))), 16)
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=8.0)
        optimizer = torch.optim.Adam(model.parameters())
        train, val = images(320, 0.45, 0.225), images(32, 0, 1)
        for epoch in range(20):
            model.train()
            for x, y in train:
                optimizer.zero_grad()
                scaler.scale(F.cross_entropy(model(x), y)).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                for x, y in val:
                    model(x)
    """)
    run = rehearse()
    names = ("causality", "loss", "mode", "gradients", "validation")
    assert statuses(run) == dict.fromkeys(names, "warn"), run.text
    assert run.result("rehearsal.causality")["subject"] == line_of("# time")
    assert run.result("rehearsal.mode")["subject"] == line_of("# dropout")
    assert "scaler.step" in run.result("rehearsal.gradients")["fix"]
    assert "sigmoid" in run.result("rehearsal.loss")["summary"]
    assert "not normalized alike" in run.result("rehearsal.validation")["summary"]


@pytest.mark.parametrize(
    ("end", "found"),
    [
        pytest.param("", {}, marks=pytest.mark.slow),
        pytest.param("model.save()", {"run": "fail"}, marks=pytest.mark.slow),
        ("os.abort()", {"run": "fail"}),
    ],
    ids=["alone", "before-an-exception", "before-a-signal"],
)
def test_a_gradient_that_is_nan_names_its_parameter(end, found):
    write_job(f"""
        import os
        for step in range(1000):
            x, y = rows(16).tensors
            loss = F.cross_entropy(model(x), y) + (model.bias * 0).sqrt().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        {end}
    """)
    run = rehearse()
    assert statuses(run) == {"finite": "fail", **found}
    assert "At step 1 the loss is finite, but the weights of bias" in run.text


@pytest.mark.parametrize(
    ("change", "check", "words"),
    [
        pytest.param("model = nn.Linear(8, 2)", "optimizer", "holds none", id="model-replaced"),
        pytest.param(
            "optimizer.step = lambda: None",
            "weights",
            "has not been called",
            id="no-step",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "optimizer.param_groups[0]['lr'] = 1e-12",
            "weights",
            "left every weight",
            id="rounds-away",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_weights_that_never_change_give_one_failure(change, check, words):
    write_job(f"{change}\nfor step in range(10**6):\n    train_step()")
    run = rehearse()
    assert statuses(run) == {check: "fail"}
    assert words in run.result(f"rehearsal.{check}")["summary"]


@pytest.mark.slow
def test_gradients_that_stop_reaching_the_optimizer():
    write_job("""
        for step in range(10**6):
            F.cross_entropy(model(torch.randn(4, 8)), torch.arange(4) % 2).backward()
            if step >= 5000:
                model.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            if step % 100_000 == 99_999:
                pass
    """)
    run = rehearse()
    assert statuses(run) == {"weights": "warn"}, run.text
    assert "From step 5,001 on" in run.result("rehearsal.weights")["summary"]


RESUMES = """
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    first = 0
    if "--resume" in sys.argv:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        first = saved["step"]
        {restore}
    for step in range(first, 10_000):
        loss = train_step()
        schedule.step()
        if (step + 1) % 1000 == 0:
            parts = dict(model=model, optimizer=optimizer, schedule=schedule)
            states = {{name: part.state_dict() for name, part in parts.items()}}
            torch.save(dict(step=step + 1, **states), "last.pt")
    print(loss)
"""


@pytest.mark.parametrize(
    ("restore", "found"),
    [
        pytest.param("pass", {"resume": "warn"}, id="weights-only"),
        pytest.param(
            "optimizer.load_state_dict(saved['optimizer']);"
            " schedule.load_state_dict(saved['schedule'])",
            {},
            id="whole",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_resume_from_the_middle_restores_the_state(restore, found):
    write_job(RESUMES.format(restore=restore))
    run = rehearse("--resume-args=--resume")
    assert statuses(run) == found, run.text
    assert "resume" in run.result("rehearsal.run")["data"]["reached"]
    assert not found or "scheduler's state" in run.result("rehearsal.resume")["summary"]


RANKS = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    wrapper = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    for step in range(10**6):
        x, y = rows(16).tensors
        loss = F.cross_entropy({called}(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if {saves} and step % 5000 == 4999:
            torch.save(model.state_dict(), "last.pt")
    dist.all_reduce(torch.zeros(4, dtype={dtype}))
    dist.barrier()
"""


def test_ranks_that_drift_apart_write_one_file_and_mix_tensors():
    write_job(RANKS.format(called="model", saves="True", dtype="torch.float32"))
    run = rehearse(command=torchrun())
    assert statuses(run) == {"replicas": "fail", "checkpoint": "warn"}, run.text
    assert "ranks 0 and 1" in run.result("rehearsal.replicas")["summary"]


@pytest.mark.slow
def test_ranks_that_drift_apart_are_reported_beside_a_later_crash():
    write_job(RANKS.format(called="model", saves="rank == 0", dtype="torch.flaot32"))
    run = rehearse(command=torchrun())
    assert statuses(run) == {"replicas": "fail", "run": "fail"}, run.text


@pytest.mark.slow
def test_a_collective_on_tensors_of_another_type():
    write_job(
        RANKS.format(
            called="wrapper", saves="rank == 0", dtype="[torch.int32, torch.float32][rank]"
        )
    )
    run = rehearse(command=torchrun())
    assert statuses(run) == {"collectives": "fail"}, run.text


def test_healthy_ranks_skip_together_to_a_save_that_only_rank_0_knows_of():
    write_job(RANKS.format(called="wrapper", saves="rank == 0", dtype="torch.float32"))
    run = rehearse(command=torchrun())
    assert statuses(run) == {}, run.text
    assert {"rehearsal.replicas", "rehearsal.collectives"} <= set(run.ids("pass"))
    assert run.result("rehearsal.run")["data"]["reached"] == ["train", "save", "end"]


JAX = """\
import jax, jax.numpy as jnp, optax
params, sgd = {"w": jnp.ones((8, 2))}, optax.adam(0.1)
state, key = sgd.init(params), jax.random.key(0)

@jax.jit
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(lambda p: LOSS)(params)
    updates, state = sgd.update(grads, state)
    return NEW, state, loss

def evaluate(params):
    return params["w"].sum()

for step in range(10**6):
    key, one = jax.random.split(key)
    params, state, loss = train_step(params, state, jax.random.normal(one, (4, 8)))
    if step % 5000 == 4999:
        evaluate(params)
"""


@pytest.mark.parametrize(
    ("loss", "new", "found"),
    [
        ("((x @ p['w']) ** 2).mean()", "optax.apply_updates(params, updates)", {}),
        ("((x @ p['w']) ** 2).mean()", "params", {"weights": "warn"}),
        (
            "jnp.sqrt(x @ p['w'] * 0).mean()",
            "optax.apply_updates(params, updates)",
            {"finite": "fail"},
        ),
    ],
    ids=["healthy", "updates-dropped", "nan"],
)
def test_jax(loss, new, found):
    write_job(JAX.replace("LOSS", loss).replace("NEW", new), header="")
    run = rehearse(command=(sys.executable, "train.py"))
    assert statuses(run) == found, run.text
    data = run.result("rehearsal.run")["data"]
    assert (data["total_steps"], data["reached"]) == (10**6, ["train", "evaluate", "end"])
    assert data["steps"] < 10
