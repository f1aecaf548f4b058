"""Trainers that have no adapter: their loops are found, and skip like the job's own."""

import os
import sys

import pytest

from support.rehearsals import findings, line_of, rehearse, write_job

ENGINE = """
from fitter.callbacks import Every
def fit(step, steps, save):
    callback = Every(5000, save)
    for _ in range(steps):
        step()
        callback.on_step()
"""
CALLBACKS = """
class Every:
    def __init__(self, interval, action):
        self.interval, self.action, self.calls = interval, action, 0
    def on_step(self):
        self.calls += 1
        if self.calls % self.interval == 0:
            self.action()
"""


def crash_of(run):
    assert findings(run) == ["run fail"], run.text
    result = run.result("rehearsal.run")
    return result["subject"], result["data"]["step"]


def test_an_installed_trainer_skips_to_the_save_of_its_callback():
    write_job(ENGINE, "site-packages/fitter/torch/engine.py", header="")  # no part of torch
    write_job(CALLBACKS, "site-packages/fitter/callbacks.py", header="")
    write_job("""
        from fitter.torch.engine import fit
        fit(train_step, 10**7, lambda: torch.save(model.state_dicts(), "last.pt"))
    """)
    path = f"PYTHONPATH={os.path.abspath('site-packages')}"
    run = rehearse(command=("env", path, sys.executable, "train.py"))
    assert crash_of(run) == (line_of("state_dicts"), 5000)


@pytest.mark.slow
def test_the_break_of_an_inner_while_ends_an_epoch_and_not_the_job():
    write_job("""
        for epoch in range(900):
            batches = 0
            while True:
                train_step()
                batches += 1
                if batches == 100:
                    break
            assert epoch != 400
    """)
    run = rehearse()
    assert crash_of(run) == (line_of("assert"), 40_100)
    assert run.result("rehearsal.run")["data"]["total_steps"] == 90_000


@pytest.mark.parametrize("key", [pytest.param("accuracy", marks=pytest.mark.slow), "acc"])
def test_ignite(key):
    write_job(f"""
        from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
        from ignite.metrics import Accuracy
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
        evaluator = create_supervised_evaluator(model, {{"accuracy": Accuracy()}})
        @trainer.on(Events.EPOCH_COMPLETED(every=500))
        def validate():
            print(evaluator.run(DataLoader(rows(64), 16)).metrics[{key!r}])
        trainer.run(DataLoader(rows(1600), 16, shuffle=True), max_epochs=5000)
    """)
    run = rehearse()
    if key == "acc":
        assert crash_of(run) == (line_of("evaluator.run"), 50_000)
    else:
        assert findings(run) == [], run.text
        assert run.result("rehearsal.run")["data"]["total_steps"] == 500_000


@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=pytest.mark.slow)])
def test_keras(backend):
    source = f"""
        import os
        os.environ.update(KERAS_BACKEND={backend!r}, KERAS_HOME="keras-home")
        import keras, numpy as np
        x = np.random.default_rng(0).normal(size=(4000, 8)).astype("float32")
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        saves = keras.callbacks.ModelCheckpoint("last.keras")
        model.fit(x, x[:, :1], epochs=2000, validation_split=0.2, callbacks=[saves])
        model.save("final")
    """
    write_job(source, header="")
    run = rehearse()
    assert crash_of(run) == (line_of('"final"'), 200_000)
    assert "save" in run.result("rehearsal.run")["data"]["reached"]


@pytest.mark.slow
def test_a_save_through_fabric_is_seen():
    write_job("""
        from lightning import Fabric
        for step in range(10**6):
            train_step()
        Fabric(accelerator="cpu").save("last.ckpt", {"model": model})
    """)
    run = rehearse()
    assert findings(run) == [], run.text
    assert "save" in run.result("rehearsal.run")["data"]["reached"]
