"""The cost of checking checkpoints. Exits 1 if a target is missed.

python benchmarks/checkpoints.py [headers] [scan] [model]
"""

import hashlib
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import IMPORT_TORCH, TRAINWORTHY, compare, seconds, side_by_side, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_HASH = """
import hashlib, sys
digest = hashlib.sha256()
with open(sys.argv[1], "rb") as file:
    while chunk := file.read(2**20):
        digest.update(chunk)
"""
PLAIN_FORWARD = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
with torch.no_grad():
    model(**tokenizer("The train left the station early in the morning.", return_tensors="pt"))
"""
PEAK_OF_SCAN = """
import sys
from pathlib import Path
from trainworthy.subjects.checkpoint.headers import LocalFiles, read_header
from trainworthy.subjects.checkpoint.weight_scan import scan_file
file = Path(sys.argv[1])
scan_file(file, read_header(LocalFiles(file.parent), file.name), hashed=True, advance=int)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""

Shapes = dict[str, tuple[int, ...]]


def header_of(shapes: Shapes) -> tuple[bytes, int]:
    """A safetensors header for bf16 tensors, and the size of their data."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text, end


def write_sparse_70b(folder: Path) -> Path:
    """Llama 3 70B's 723 tensors in 30 shards."""
    width, inner, keys, vocab = 8192, 28672, 1024, 128256
    layer = {
        **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": (keys, width) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
        "mlp.down_proj": (width, inner),
        **{f"{name}_layernorm": (width,) for name in ("input", "post_attention")},
    }
    shapes = {
        f"model.layers.{n}.{k}.weight": shape for n in range(80) for k, shape in layer.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocab, width))
    shapes["model.norm.weight"] = (width,)
    folder.mkdir()
    index = {name: f"model-{n % 30 + 1:05}-of-00030.safetensors" for n, name in enumerate(shapes)}
    for shard in set(index.values()):
        header, size = header_of({k: shape for k, shape in shapes.items() if index[k] == shard})
        with open(folder / shard, "wb") as file:
            file.write(header)
            file.truncate(len(header) + size)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": vocab,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_cached(folder: Path, matrices: int) -> Path:
    """Matrices of 32 MiB, laid out as in the Hub cache so that the hash is checked too."""
    values = np.random.default_rng(0).normal(0, 0.02, 2**24).astype(np.float32)
    data = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    header, _ = header_of({f"layers.{n}.weight": (4096, 4096) for n in range(matrices)})
    (folder / "blobs").mkdir(parents=True)
    digest = hashlib.sha256()
    with open(folder / "blobs/new", "wb") as file:
        for part in (header, *[data] * matrices):
            file.write(part)
            digest.update(part)
    blob = (folder / "blobs/new").rename(folder / "blobs" / digest.hexdigest())
    (folder / "model.safetensors").symlink_to(blob)
    (folder / "config.json").write_text("{}")
    return folder / "model.safetensors"


def headers(scratch: Path) -> list[bool]:
    quick = [*TRAINWORTHY, "--quick"]
    # It has no tokenizer, and only the cost of its files is in question.
    with_model = [*quick, "--model", write_sparse_70b(scratch / "70b"), "--ignore", "tokenizer"]
    ratio, added, importing = side_by_side(
        lambda: seconds(with_model) - seconds(quick), lambda: seconds(IMPORT_TORCH)
    )
    label = f"added to --quick by 70B / import torch ({added:.3f} s against {importing:.3f} s)"
    return [verdict(label, ratio, at_most=0.2)]


def scan(scratch: Path) -> list[bool]:
    small, large = write_cached(scratch / "small", 8), write_cached(scratch / "large", 80)
    ours = [*TRAINWORTHY, "--full", "--select", "checkpoint.values", "--model", large.parent]
    plain = [sys.executable, "-c", PLAIN_HASH, large]
    met = [compare("scan and hash of 2.5 GiB / SHA-256", ours, plain, at_most=1.5, pairs=5)]
    if sys.platform == "linux":
        peaks = [
            int(subprocess.check_output([sys.executable, "-c", PEAK_OF_SCAN, file])) / 1024
            for file in (large, small)
        ]
        label = "peak memory, ten times the file ({:.0f} MiB against {:.0f} MiB)".format(*peaks)
        met.append(verdict(label, peaks[0] / peaks[1], at_most=1.1))
    return met


def model(_: Path) -> list[bool]:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download(MODEL, allow_patterns=wanted, ignore_patterns=["*/*"])
    plain = [sys.executable, "-c", PLAIN_FORWARD, folder]
    ours = [*TRAINWORTHY, "--model", folder]
    return [compare("default check of 135M / load and one forward", ours, plain, 1.5, pairs=3)]


def main() -> int:
    parts = {each.__name__: each for each in (headers, scan, model)}
    with tempfile.TemporaryDirectory() as scratch:
        met = [each for name in sys.argv[1:] or parts for each in parts[name](Path(scratch))]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
