"""Flax's NNX feeds nothing back: its optimizer changes in place."""

import pytest

from support.rehearsals import findings, line_of, rehearse, write_job

HEADER = """\
import jax, jax.numpy as jnp, optax
from flax import nnx

def make(tx):
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

def descend(model, opt, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    opt.update(model, grads)
    return loss

def batch(step):
    return jax.random.normal(jax.random.key(step), (8, 4))

fit = nnx.jit(descend)
"""
LOOPS = """
model, opt = make(optax.sgd(0.1))
for step in range(10**6):
    loss = fit(model, opt, batch(step))

restored = nnx.merge(*nnx.split(make(optax.adam(0.1))))
train_step, losses, notes = nnx.cached_partial(fit, *restored), [], {}
for step in range(10**6):
    losses.append(train_step(batch(step)))
    notes = {**notes, "last": step, 0: step}  # it is fed back, and is no pytree

model, optimizer = make(optax.adam(0.1))
for step in range(10**6):
    descend(model, optimizer, batch(step))
"""


@pytest.mark.slow
def test_each_way_to_write_a_step_skips_to_the_end():
    write_job(LOOPS, header=HEADER)
    run = rehearse()
    data = run.result("rehearsal.run")["data"]
    assert (findings(run), data["total_steps"]) == ([], 3 * 10**6), run.text
    assert data["steps"] < 30


def test_a_late_crash_and_a_nan_are_found():
    loop = """
    model, opt = make(optax.adam(0.1))
    for step in range(10**6):
        fit(model, opt, batch(step) * jnp.nan)
        if step % 5000 == 4999:
            nnx.state(model).save("weights")
    """
    write_job(loop, header=HEADER)
    run = rehearse()
    assert findings(run) == ["finite fail", "run fail"], run.text
    crash = run.result("rehearsal.run")
    assert (crash["subject"], crash["data"]["step"]) == (line_of(".save("), 5000)


def test_the_step_of_a_train_state_moves_on_with_a_skip():
    source = """
        import jax, jax.numpy as jnp, optax
        from flax.training.train_state import TrainState
        state = TrainState.create(apply_fn=jnp.dot, params={"w": jnp.ones(8)}, tx=optax.adam(0.01))
        @jax.jit
        def train_step(state):
            grads = jax.grad(lambda params: (params["w"] ** 2).mean())(state.params)
            return state.apply_gradients(grads=grads)
        while state.step < 10**6:
            state = train_step(state)
            if int(state.step) % 20_000 == 0:
                state.save()
    """
    write_job(source, header="")
    run = rehearse()
    assert findings(run) == ["run fail"], run.text
    crash = run.result("rehearsal.run")
    assert (crash["subject"], crash["data"]["step"]) == (line_of(".save("), 20_000)
