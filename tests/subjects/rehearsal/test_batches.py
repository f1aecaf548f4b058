"""Real jobs whose batches repeat, or whose labels and targets teach the wrong thing."""

import pytest

from support.rehearsals import findings, line_of, rehearse, torchrun, write_job

BATCHES, LABELS, CAUSALITY = "rehearsal.batches", "rehearsal.labels", "rehearsal.causality"
NO_SWEEP = ("--ignore", "rehearsal.rows")


def subjects(run, check):
    return {result["subject"]: result["summary"] for result in run.results(check)}


LOADERS = """
    import numpy as np
    data = rows(640)
    class Stream(IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return itertools.islice(iter(data), *((worker.id, None, 2) if HEALTHY else (None,)))
    class Noisy(TensorDataset):
        noise = None
        def __getitem__(self, index):
            return data[index][0] + self.noise.normal(), data[index][1]
    def seed_worker(number):
        torch.utils.data.get_worker_info().dataset.noise = np.random.default_rng(number * HEALTHY)
    noisy = DataLoader(Noisy(*data.tensors), 16, num_workers=2, worker_init_fn=seed_worker)
    for batch in noisy:  # seeds
        train_step(batch)
    for batch in DataLoader(Stream(), 16, num_workers=2):  # stream
        train_step(batch)
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0)
    loader = DataLoader(data, 16, sampler=sampler)
    next(iter(loader))
    for epoch in range(10):
        sampler.set_epoch(epoch * HEALTHY)
        for batch in loader:  # epochs
            train_step(batch)
    fixed = DataLoader(data, 640 if HEALTHY else 16)
    for step in range(1000):
        train_step(next(iter(fixed)))  # restart
"""


def test_batches_that_workers_epochs_and_steps_repeat():
    write_job(LOADERS.replace("HEALTHY", "False"))
    run = rehearse(*NO_SWEEP)
    assert findings(run) == ["batches fail", *["batches warn"] * 3], run.text
    found = subjects(run, BATCHES)
    assert "dataset.noise from the same seed" in found[line_of("# seeds")]
    assert "IterableDataset" in found[line_of("# stream")]
    assert "DistributedSampler" in found[line_of("# epochs")]
    assert "started anew" in found[line_of("# restart")]


def test_the_same_loaders_when_they_are_healthy():
    write_job(LOADERS.replace("HEALTHY", "True"))
    run = rehearse()
    assert findings(run) == [], run.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    ["None", "torch.utils.data.DistributedSampler(data)"],
)
def test_ranks_with_no_distributed_sampler_that_each_augment_in_their_own_way(sampler):
    write_job(f"""
        torch.distributed.init_process_group("gloo")
        model, data = nn.parallel.DistributedDataParallel(model), rows(640)
        torch.manual_seed(torch.distributed.get_rank())
        for x, y in DataLoader(data, 16, sampler={sampler}):
            train_step((x + torch.randn_like(x), y))
    """)
    run = rehearse(command=torchrun())
    assert findings(run) == (["batches warn"] if sampler == "None" else []), run.text
    assert sampler != "None" or "DistributedSampler" in run.result(BATCHES)["fix"]


@pytest.mark.parametrize(
    ("labels", "loss", "found", "words"),
    [
        pytest.param("y * 0 - 100", "F.cross_entropy(z, y)", "fail", "masked", id="all-ignored"),
        pytest.param(
            "y * 0",
            "F.cross_entropy(z, y)",
            "warn",
            "All 640",
            id="one-class",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "y.sort().values",
            "F.cross_entropy(z, y)",
            "warn",
            "sorted by class",
            id="sorted",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "y * 2.0 - 1",
            "F.binary_cross_entropy_with_logits(z[:, 0], y)",
            "fail",
            "from -1 to 1",
            id="signs",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_labels_that_teach_nothing_give_one_finding(labels, loss, found, words):
    write_job(f"""
        x, y = rows(640).tensors
        for x, y in DataLoader(TensorDataset(x, {labels}), 16):
            z = model(x)
            loss = {loss}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """)
    run = rehearse()
    assert findings(run) == [f"labels {found}"], run.text
    assert words in run.result(LABELS)["summary"]


LANGUAGE_MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
            self.drop, self.mix = nn.Dropout(0.1), nn.Linear(16, 16)
        def forward(self, ids, labels):
            x = self.drop(self.embed(ids))
            x = x + F.scaled_dot_product_attention(self.mix(x), x, x, is_causal={is_causal})
            return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10**5):
        text = torch.randint(50, (4, 34))
        loss = model(text[:, :32], text[:, {shift} : 32 + {shift}])  # here
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("LOSS", step, loss.item())
"""


@pytest.mark.parametrize(
    ("is_causal", "shift", "status", "words"),
    [
        pytest.param(False, 1, "fail", "sees the future", id="no-mask"),
        pytest.param(True, 2, "fail", "shifted twice", id="twice", marks=pytest.mark.slow),
        pytest.param(True, 0, "warn", "not shifted", id="never", marks=pytest.mark.slow),
    ],
)
def test_a_language_model_that_cheats(is_causal, shift, status, words):
    write_job(LANGUAGE_MODEL.format(is_causal=is_causal, shift=shift))
    run = rehearse()
    assert findings(run) == [f"causality {status}"], run.text
    assert words in run.result(CAUSALITY, line_of("# here"))["summary"]


@pytest.mark.slow
def test_probing_a_healthy_language_model_changes_none_of_its_losses():
    write_job(LANGUAGE_MODEL.format(is_causal=True, shift=1))
    probed, alone = rehearse("-v"), rehearse("-v", select="rehearsal.run")
    losses = [[s for s in run.text.splitlines() if "LOSS" in s] for run in (probed, alone)]
    assert losses[0] == losses[1] != []
    assert (findings(probed), probed.result(CAUSALITY)["status"]) == ([], "pass")


JAX = """\
import jax, jax.numpy as jnp, numpy as np
data, weights, key = np.random.randn(640, 8), jnp.ones((8, 2)), jax.random.key(0)

@jax.jit
def train_step(weights, batch, key, step):
    kept = jax.random.bernoulli({key}, 0.9, batch.shape)
    return weights - 0.01 * jax.grad(lambda w: ((batch * kept @ w) ** 2).mean())(weights)

for step in range(10**5):
    batch = data[np.random.default_rng({seed}).integers(0, 640, 16)]
    weights = train_step(weights, batch, key, step)
"""


@pytest.mark.parametrize(
    ("key", "seed", "words"),
    [
        pytest.param("key", "step", "same random key (`key`)", id="key"),
        pytest.param("jax.random.fold_in(key, step)", "0", "same batch (`batch`)", id="batch"),
    ],
)
def test_jax(key, seed, words):
    write_job(JAX.format(key=key, seed=seed), header="")
    run = rehearse()
    assert findings(run) == ["batches warn"], run.text
    assert words in run.result(BATCHES)["summary"]
