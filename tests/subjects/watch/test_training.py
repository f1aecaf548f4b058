"""What a watched run logs, and the alerts that it raises."""

import json
import subprocess
from pathlib import Path
from statistics import mean

import jsonschema
import pytest

import trainworthy
from support.namespaces import after, unshared
from support.running import environment
from support.watching import PYTHON, TORCHRUN, logged, problems, watch, write_job
from trainworthy.agent.reader import EventReader
from trainworthy.agent.settings import Settings, with_agent
from trainworthy.agent.watch.events import Logged, NotFinite

VALIDATE = """
    if step % 20 == 0:
        model.eval()
        with torch.no_grad():
            time.sleep(0.4)
            print("val", F.mse_loss(model(x), x[:, :1] * {factor}).item())
        model.train()
"""


def agent_events():
    settings = Settings("watch", str(Path.cwd()), {"log_every": 10, "heartbeat_seconds": 5})
    subprocess.run(PYTHON, env=with_agent(environment(), settings), check=True)
    return EventReader(Path.cwd()).poll()


def test_a_healthy_job_is_logged_and_unchanged():
    write_job(
        before="loader = iter(torch.utils.data.DataLoader(range(99)))",
        inside="next(loader)",
        after_step="""
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    print("train", loss.item(), norm.item())"""
        + VALIDATE.format(factor=1),
        after="print(model[0].weight.tolist(), torch.rand(1), sys.argv, input())",
    )
    command = [*PYTHON, "a b"]
    run = watch(command=command, input="typed\n")
    alone = subprocess.run(command, capture_output=True, text=True, input="typed\n")
    assert (run.exit_code, run.stdout, problems(run)) == (0, alone.stdout, set())
    printed = [line.split() for line in alone.stdout.splitlines()]
    losses = [float(words[1]) for words in printed if words[0] == "train"]
    norms = [float(words[2]) for words in printed if words[0] == "train"]
    logs = logged()
    assert [log["step"] for log in logs] == [1, 10, 20, 30, 40]
    assert (logs[2]["loss"], logs[2]["grad_norm"]) == pytest.approx(
        (mean(losses[10:20]), norms[19])
    )
    assert logs[3]["lr"] == pytest.approx(0.01)
    assert logs[3]["step_seconds"] < 0.04  # without the validation's 0.4 s
    assert logs[3]["samples_per_second"] == pytest.approx(4 / logs[3]["step_seconds"])
    assert min(logs[3][name] for name in ("data_seconds", "memory_active_bytes")) > 0
    validations = [float(words[1]) for words in printed if words[0] == "val"]
    assert [log["val_loss"] for log in logged("val_loss")] == pytest.approx(validations)
    assert json.loads(Path("run/run_config.json").read_text())["last_step"] == 40
    assert list(Path("run").glob("events.out.tfevents.*"))
    schema = json.loads((Path(trainworthy.__file__).parent / "report.schema.json").read_text())
    jsonschema.validate(run.report, schema)


def test_one_bad_run_raises_each_alert_and_stops_on_nan():
    write_job(
        inside="""
        optimizer.param_groups[0]["lr"] = 0 if step > 60 else 0.01
        x *= 40 if step == 33 else 1.05 ** max(step - 80, 0)
        if step == 163:
            x[0, 0] = torch.nan
        time.sleep(0.1 * (step > 163))
        """,
        after_step=VALIDATE.format(factor="torch.nan"),
        steps=1000,
    )
    Path("train.py").write_text(Path("train.py").read_text().replace("0.4", "0"))
    run = watch("--stop-on", "nan")
    assert problems(run) == {"spike", "divergence", "learning-rate", "validation", "nan"}
    steps = {r["data"].get("kind"): r["data"].get("step") for r in run.report["results"]}
    assert (run.exit_code, steps["spike"], steps["nan"]) == (1, 33, 163)
    assert "the batch" in run.result("watch.nan")["summary"]


ORIGINS = """
import atexit, os, torch
torch.set_num_threads(1)
torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])  # imports what the forks would

def train(fault, kind=torch.optim.SGD, clips=False, in_place=False, scales=False, steps=9):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer, scaler = kind(model.parameters()), torch.amp.GradScaler("cpu", enabled=scales)
    for step in range(1, steps + 1):
        bad = lambda name: torch.nan if (step, fault) == (5, name) else 1.0
        model[1].bias.data *= bad("weight")
        hook = model[0].weight.register_hook(lambda gradient: gradient * bad("gradient"))
        other = model[0].register_forward_hook(lambda *call: call[2] * bad("output"))
        loss = model(torch.ones(2) * bad("input")).sum() * bad("loss")
        optimizer.zero_grad(set_to_none=not in_place)
        scaler.scale(loss).backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        hook.remove(), other.remove()

for number, case in enumerate(CASES):
    if not os.fork():
        os.environ["RANK"] = str(number)
        train(**eval(f"dict({case})"))
        atexit._run_exitfuncs()
        os._exit(0)
    os.wait()
"""


def test_where_a_nan_began():
    cases = {
        "fault=None": None,
        "fault='weight'": (5, "weight", "1.bias"),
        "fault='weight', clips=True": (5, "weight", "1.bias"),
        "fault='input'": (5, "input", ""),
        "fault='output'": (5, "output", ""),
        "fault='loss'": (5, "loss", ""),
        "fault='gradient'": (5, "gradient", "0.weight"),
        "fault='gradient', steps=5": (5, "gradient", "0.weight"),
        "fault='gradient', clips=True": (5, "gradient", "0.weight"),
        "fault='gradient', kind=torch.optim.Adam, in_place=True": (5, "gradient", "0.weight"),
        "fault='gradient', scales=True, clips=True": None,
        "fault='loss', scales=True": (5, "loss", ""),
    }
    Path("train.py").write_text(f"CASES = {list(cases)}{ORIGINS}")
    events = agent_events()
    found = {event.rank: event.origin[:3] for event in events if isinstance(event, NotFinite)}
    assert {case: found.get(number) for number, case in enumerate(cases)} == cases


@pytest.mark.slow
def test_two_ranks_are_combined_and_quiet():
    write_job(
        inside="time.sleep(0.03 + 0.5 * (step == 15 and rank == 0))",
        after_step="os.write(1, f'{step} {loss.item()}\\n'.encode())",
        before="torch.manual_seed(rank)",
    )
    run = watch(command=TORCHRUN)
    assert (run.exit_code, problems(run)) == (0, set())
    first = [float(line.split()[1]) for line in run.stdout.splitlines() if line.startswith("1 ")]
    assert logged()[0]["loss"] == pytest.approx(mean(first))
    assert run.result("watch.straggler")["status"] == "pass"


@pytest.mark.parametrize(
    ("every", "expected"), [(2, {"disk"}), pytest.param(200, set(), marks=pytest.mark.slow)]
)
def test_a_disk_that_will_fill(every, expected):
    Path("out").mkdir()
    write_job(
        after_step=f"""
        time.sleep(0.04)
        if step % {every} == 0 or step == 1:
            torch.save({{"weights": torch.zeros(2**18)}}, f"out/{{step}}.pt")
        if step == 60:
            sys.exit()
        """,
        steps=400,
    )
    small_disk = [*unshared("-rm"), *after("mount -t tmpfs -o size=64m none out")]
    assert problems(watch("--log-every", "2", prefix=small_disk)) == expected


TRAINER = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
mask = (torch.arange(16) < 10).long()
rows = [{"input_ids": x, "attention_mask": mask, "labels": x} for x in torch.randint(64, (32, 16))]
arguments = transformers.TrainingArguments(
    "out", max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2, report_to=[],
    logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=3, use_cpu=True)
trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config), arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
"""


@pytest.mark.slow
def test_the_trainers_own_figures_are_logged():
    Path("train.py").write_text(TRAINER)
    run = watch("--log-every", "1")
    assert (run.exit_code, problems(run)) == (0, set())
    own = json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["log_history"]
    for ours, theirs in (
        ("loss",) * 2,
        ("grad_norm",) * 2,
        ("lr", "learning_rate"),
        ("val_loss", "eval_loss"),
    ):
        expected = [log[theirs] for log in own if theirs in log]
        assert [log[ours] for log in logged(ours)] == pytest.approx(expected, rel=1e-4)
    last = logged()[-1]
    assert last["tokens_per_second"] * last["step_seconds"] == pytest.approx(40)
    assert last["tflops"] > 0
    assert run.result("watch.run")["data"]["checkpoint"].endswith("out/checkpoint-4")


ACCELERATE = """
import accelerate, torch
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=True)
model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
loader = torch.utils.data.DataLoader(torch.randint(50, (80, 12)), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for ids in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        accelerator.backward(loss)
        optimizer.step(), optimizer.zero_grad(), print(loss.item())
"""


@pytest.mark.slow
def test_accelerates_micro_batches_make_one_step():
    Path("train.py").write_text(ACCELERATE)
    losses = list(map(float, watch().stdout.split()))
    first, last = logged()
    assert (first["loss"], last["loss"]) == pytest.approx((mean(losses[:2]), mean(losses[2:])))
    assert (last["step"], last["tokens_per_second"] * last["step_seconds"]) == pytest.approx(
        (10, 96)
    )


LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 2)
    def training_step(self, batch, index):
        self.net.bias.data *= torch.nan if self.global_step == 10 else 1
        loss = self.net(batch).square().mean()
        print(loss.item())
        return loss
    def validation_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.net(batch), batch)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = torch.utils.data.DataLoader(torch.randn(32, 2), 4)
trainer = lightning.Trainer(
    max_epochs=2, accelerator="cpu", logger=False, enable_progress_bar=False,
    enable_model_summary=False, callbacks=lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1)
)
trainer.fit(Model(), loader, loader)
"""


@pytest.mark.slow
def test_lightning():
    Path("train.py").write_text(LIGHTNING)
    run = watch()
    assert "step 11: the weight net.bias " in run.result("watch.nan")["summary"]
    assert logged()[0]["loss"] == pytest.approx(float(run.stdout.split()[0]))
    assert logged("val_loss")[0]["step"] == 8
    assert run.result("watch.run")["data"]["checkpoint"].endswith("step=8.ckpt")
    assert json.loads(Path("run/run_config.json").read_text())["last_step"] == 16


JAX = """
import jax
@jax.jit
def step(weights, x):
    loss, gradient = jax.value_and_grad(lambda w: ((w["a"] * x) ** 2).mean())(weights)
    return {"a": weights["a"] - 0.1 * gradient["a"]}, loss
weights = {"a": jax.numpy.ones(4)}
step.lower(weights, 1.0)
for number in range(1, 21):
    weights, loss = step(weights, float("nan") if number == 17 else 1.0)
    print(loss)
"""


def test_jax():
    Path("train.py").write_text(JAX)
    run = watch()
    losses = list(map(float, run.stdout.split()))
    assert [log["loss"] for log in logged()] == pytest.approx([1, mean(losses[1:10]), None])
    assert run.result("watch.nan")["data"]["step"] == 17


JAX_LOOPS = """
import os, jax
def error(w, b):
    return ((w + b - 1) ** 2).mean()
def descend(w, b):
    gradients = jax.grad(error, (0, 1))(w, b)
    return w - 0.1 * gradients[0], b - 0.1 * gradients[1]
without_loss, with_loss = jax.jit(descend), jax.jit(lambda *old: (*descend(*old), error(*old)))
gradient = jax.jit(jax.value_and_grad(lambda w: (error(w, 0), {}), has_aux=True))
for number, loop in enumerate(LOOPS):
    if not os.fork():
        os.environ["RANK"] = str(number)
        w, b = jax.numpy.zeros(4), jax.numpy.zeros(())
        for _ in range(10):
            exec(loop)
        os._exit(0)
    os.wait()
"""


def test_the_ways_to_write_a_jax_step():
    loops = {  # the first loss
        "w, b = without_loss(w, b)": None,
        "w, b, loss = with_loss(w, b)": 1,
        "w, b = descend(w, b)": None,
        "w -= gradient(w)[1]": 1,
        "w -= jax.value_and_grad(error)(w, b)[1]": 1,
        "gradient(w) if _ < 3 else without_loss(w, b)": 1,
        "gradient(w), without_loss(w, b)": 1,
    }
    Path("train.py").write_text(f"LOOPS = {[*loops, 'jax.jit(error)(w, b)']}{JAX_LOOPS}")
    logs = [event for event in agent_events() if isinstance(event, Logged)]
    assert [(log.rank, log.step) for log in logs] == [(n, s) for n in range(7) for s in (1, 10)]
    assert [log.window.loss for log in logs[::2]] == list(loops.values())


JAX_LIBRARIES = """
import os
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
import equinox as eqx, jax, optax
from flax import nnx
def error(w):
    return ((w - 1) ** 2).mean()
def descend(w, differentiate=jax.value_and_grad):
    loss, gradient = differentiate(error)(w)
    return w - 0.1 * gradient, loss
def update(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: error(model.bias[...]))(model)
    optimizer.update(model, gradients)
    return loss
for number, (start, loop) in enumerate(LOOPS):
    if not os.fork():
        os.environ["RANK"] = str(number)
        w, model = jax.numpy.zeros((2, 4)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        optimizer, step = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), eval(start)
        for _ in range(10):
            exec(loop)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_steps_under_pmap_flax_and_equinox():
    loops = [
        ("jax.pmap(descend)", "w, loss = step(w)"),
        ("nnx.jit(update)", "step(model, optimizer)"),
        ("eqx.filter_jit(descend)", "w, loss = step(w, eqx.filter_value_and_grad)"),
        ("eqx.filter_pmap(descend)", "w, loss = step(w)"),
        ("eqx.filter_value_and_grad(error)", "w -= step(w)[1]"),
        ("eqx.filter_jit(error)", "step(w)"),  # no step
    ]
    Path("train.py").write_text(f"LOOPS = {loops}{JAX_LIBRARIES}")
    logs = [event for event in agent_events() if isinstance(event, Logged)]
    assert [(log.rank, log.step) for log in logs] == [(n, s) for n in range(5) for s in (1, 10)]
    assert [log.window.loss for log in logs[::2]] == [1] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiled",
    [
        "model = torch.compile(model, backend='aot_eager', fullgraph=True)",
        "optimizer.step = torch.compile(optimizer.step, backend='eager')",
    ],
)
def test_torch_compile_sees_the_same_graphs(compiled):
    counts = "print(loss.item(), torch._dynamo.utils.counters['stats']['unique_graphs'])"
    write_job(before=compiled, after_step=VALIDATE.format(factor=1), after=counts, steps=22)
    run = watch()
    alone = subprocess.run(PYTHON, capture_output=True, text=True)
    assert (run.stdout, problems(run)) == (alone.stdout, set())
    assert [log["step"] for log in logged()] == [1, 10, 20]


@pytest.mark.gpu
def test_a_gpu_is_not_waited_for_between_logs():
    write_job(
        before="""
        clip = lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 1) is None or None
        model.cuda(), optimizer.register_step_pre_hook(clip)
        """,
        inside="""
        torch.cuda.set_sync_debug_mode("default")
        x = x.cuda()
        model[2].bias.data *= torch.nan if step == 14 else 1
        torch.cuda.set_sync_debug_mode("default" if step == 1 or step % 10 == 0 else "error")
        """,
        steps=20,
    )
    run = watch()
    assert (run.exit_code, problems(run)) == (0, {"nan"})
    assert "step 14: the weight 2.bias " in run.result("watch.nan")["summary"]
    assert logged()[1]["memory_reserved_bytes"] > 0
