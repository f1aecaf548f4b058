import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from support.checkpoints import tiny_llama
from trainworthy.models import build
from trainworthy.models.config import parse
from trainworthy.models.lora import add_lora

LLAMA = "llama3:layers=2,hidden=32,heads=4,kv_heads=2,mlp=64,vocab=259"
NANOCHAT = "nanochat:layers=2,hidden=32,heads=2,vocab=259"
IDS = torch.randint(259, (2, 70), generator=torch.Generator().manual_seed(0))


def shaken(model):
    """No weight is left at zero or one, where it could hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama3:1b", 1_235_814_400),
        ("llama3:3b", 3_212_749_824),
        ("llama3:8b", 8_030_261_248),
        ("llama3:70b", 70_553_706_496),
        ("nanochat:d12", 185_597_976),
        ("nanochat:d20", 560_988_200),
        ("nanochat:d32", 1_879_048_256),
    ],
)
def test_presets_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        model = build(name)
    assert all(weight.is_meta for weight in model.parameters())
    assert sum(weight.numel() for weight in model.parameters()) == parameters
    assert parse(name).parameters == parameters


def test_flops_of_llama_8b():
    with torch.device("meta"):
        assert build("llama3:8b").flops_per_token(8192) == 57_914_449_920


@pytest.mark.parametrize(
    ("name", "lora_rank", "tolerance"),
    [
        ("llama3:layers=2,kv_heads=1,vocab=512", None, 0.002),
        ("llama3:layers=2,vocab=512,tied=true", None, 0.002),
        ("nanochat:layers=2,vocab=500", None, 0.002),
        ("llama3:layers=4,vocab=512", 8, 0.03),  # nothing below the first adapters needs a gradient
    ],
)
def test_flops_agree_with_torchs_counter(name, lora_rank, tolerance):
    model = build(name, attention="math")  # the counter gives fused CPU attention no FLOPs
    if lora_rank:
        add_lora(model, lora_rank)
    with FlopCounterMode(display=False) as counter:
        model(IDS, labels=IDS).backward()
    counted = counter.get_total_flops() / IDS.numel()
    assert model.flops_per_token(70) == pytest.approx(counted, rel=tolerance)


@pytest.mark.parametrize(("tied", "seq_len"), [(False, 70), (True, 70), (False, 300)])
def test_llama3_is_transformers_llama(tied, seq_len):
    ids = IDS.repeat(1, 5)[:, :seq_len]  # on a CPU, 300 are attended to in bands
    theirs = shaken(tiny_llama(rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=tied))
    theirs.model.embed_tokens.padding_idx = None
    ours = build(f"{LLAMA},tied={tied}")
    ours.load_state_dict(theirs.state_dict())
    expected = theirs(ids, labels=ids)
    loss = ours(ids, labels=ids)
    assert_close(ours(ids), expected.logits, atol=1e-4, rtol=1e-4)
    assert_close(loss, expected.loss)
    (loss + expected.loss).backward()
    gradients = [{name: w.grad for name, w in each.named_parameters()} for each in (ours, theirs)]
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_nanochat_follows_its_equations():
    model = shaken(build(NANOCHAT))
    w = {name: weight.double() for name, weight in model.state_dict().items()}
    angles = torch.outer(torch.arange(70.0), 10_000 ** -(torch.arange(8) / 8)).double()
    future = torch.full((70, 70), -math.inf).triu(1)

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def turn(x):
        turned = torch.complex(x[..., :8], x[..., 8:]) * torch.exp(1j * angles)
        return norm(torch.cat([turned.real, turned.imag], -1))

    x = first = norm(w["model.embed_tokens.weight"][IDS])
    for i in range(2):
        m = {k.split(".")[-2]: v.T for k, v in w.items() if f"layers.{i}." in k}
        x = w["model.stream_scales"][i] * x + w["model.embedding_scales"][i] * first
        q, k, v = ((norm(x) @ m[f"{n}_proj"]).view(2, 70, 2, 16).transpose(1, 2) for n in "qkv")
        mixed = (turn(q) @ turn(k).mT / 4 + future).softmax(-1) @ v
        x = x + mixed.transpose(1, 2).flatten(2) @ m["o_proj"]
        x = x + (norm(x) @ m["up_proj"]).relu() ** 2 @ m["down_proj"]
    logits = 15 * torch.tanh(norm(x) @ w["lm_head.weight"].T / 15)
    assert logits.shape[-1] == 320
    assert_close(model(IDS), logits[..., :259].float(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [LLAMA, f"{LLAMA},tied=true,qk_norm=true", NANOCHAT])
@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_and_its_gradients_are_torchs(name, fused):
    model, labels = shaken(build(name)), IDS.masked_fill(IDS < 60, -100)
    plain = functional.cross_entropy(model(IDS)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    ours = model(IDS, labels=labels, fused=fused)
    assert_close(ours, plain)
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(3 * ours, weights), torch.autograd.grad(3 * plain, weights))


@pytest.mark.parametrize(
    ("name", "deviations"),
    [
        (
            "llama3:layers=2,vocab=512",
            {
                "embed_tokens": 1,
                "lm_head": 0.0872,  # 128 ** -0.5, less what the cut takes
                "1.mlp.gate_proj": 0.02,
                "0.self_attn.o_proj": 0.01414,
                "1.mlp.up_proj": 0.01,
                "model.norm": 0,
            },
        ),
        ("llama3:layers=2,vocab=512,tied=true", {"embed_tokens": 0.0872}),
        (
            "nanochat:layers=2,vocab=512",
            {"embed_tokens": 1, "lm_head": 0.001, "0.mlp.up_proj": 0.0884, "1.mlp.down_proj": 0},
        ),
    ],
)
def test_init_rules_hold_after_the_meta_device(name, deviations):
    with torch.device("meta"):
        model = build(name)
    model.to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.fill_(math.nan)
    torch.manual_seed(0)
    model.init_weights()
    assert_close(model.state_dict(), build(name, seed=0).state_dict())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("tied" in name)
    for part, deviation in deviations.items():
        (weight,) = (each for key, each in model.state_dict().items() if f"{part}.weight" in key)
        assert weight.std().item() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        (LLAMA, ["matrix", "embedding", "output", "norms"]),
        (f"{LLAMA},tied=true", ["matrix", "output", "norms"]),
        (NANOCHAT, ["matrix", "embedding", "output", "stream_scales", "embedding_scales"]),
    ],
)
def test_groups_hold_each_weight_once(name, groups):
    model = build(name)
    found = torch.optim.AdamW(model.param_groups()).param_groups
    assert [group["name"] for group in found] == groups
    assert sorted(id(w) for g in found for w in g["params"]) == sorted(map(id, model.parameters()))


def test_nanochats_own_rates():
    with torch.device("meta"):
        groups = build("nanochat:hidden=3072").param_groups(own_rates=True)
    assert [group["lr"] for group in groups] == [0.02, 0.1, 0.002, 0.005, 0.5]


def test_a_back_end_can_be_forced():
    assert_close(build(LLAMA, attention="math", seed=0)(IDS), build(LLAMA, seed=0)(IDS))
    with pytest.raises(RuntimeError, match=r"No (viable|available)"):
        build(LLAMA, attention="cudnn")(IDS)  # a CPU has none


@pytest.mark.parametrize("name", [LLAMA, NANOCHAT])
def test_flops_do_not_shrink_with_a_ranks_shard(name):
    model = build(name)
    whole = model.flops_per_token(70)
    for weight in model.parameters():
        weight.data = weight.data.flatten()[: weight.numel() // 8]
    assert model.flops_per_token(70) == whole
