"""`assert_kernel` on the frameworks' own operations, over many seeds, to find false alarms.

    python benchmarks/stock_kernels.py [--framework torch|jax] [--seeds 20] [--only softmax]

Each operation is its own reference. Exits 1 if one is rejected that is not known to be wrong.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainworthy.testing import Floats, Indices, KernelMismatch, assert_kernel

DTYPES = ("float32", "bfloat16", "float16")
ROWS = Floats("rows cols")
WEIGHT = Floats("cols")
LABELS = Indices("rows", below="cols", ignore=-100)
TOKENS = Indices("tokens", below="rows")
SUMS_IN_16_BITS = {"bfloat16": "gradient", "float16": "gradient"}
FACTORS = (Floats("m k"), Floats("k n"))


@dataclass
class Operation:
    function: Callable[..., Any]
    specs: tuple[Any, ...]
    inexact: dict[str, str] = field(default_factory=dict)  # dtype: "output" or "gradient"
    reference: Callable[..., Any] | None = None  # the function itself, unless given


def torch_operations() -> tuple[Any, dict[str, Operation]]:
    import torch
    import torch.nn.functional as F

    heads = (Floats("b h q d"), Floats("b h k d"), Floats("b h k d"))
    return torch, {
        "matmul": Operation(torch.matmul, FACTORS),
        "softmax": Operation(lambda x: x.softmax(-1), (ROWS,)),
        "layer norm": Operation(
            lambda x, w, b: F.layer_norm(x, w.shape, w, b), (ROWS, WEIGHT, WEIGHT), SUMS_IN_16_BITS
        ),
        "plain layer norm": Operation(lambda x: F.layer_norm(x, x.shape[-1:]), (ROWS,)),
        "RMS norm": Operation(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), (ROWS, WEIGHT)),
        "cross entropy": Operation(
            lambda x, y: F.cross_entropy(x, y, reduction="none"), (ROWS, LABELS)
        ),
        "mean cross entropy": Operation(F.cross_entropy, (ROWS, LABELS), {"float16": "output"}),
        "attention": Operation(F.scaled_dot_product_attention, heads),
        "cumsum": Operation(lambda x: x.cumsum(-1), (ROWS,)),
        "embedding": Operation(F.embedding, (TOKENS, ROWS), SUMS_IN_16_BITS),
    }


def jax_operations() -> tuple[Any, dict[str, Operation]]:
    import jax
    import jax.numpy as jnp

    def widened(function: Callable[..., Any]) -> Callable[..., Any]:
        """JAX has no norm or loss of its own. Flax and Optax build them like this, in float32."""

        def call(x: Any, *others: Any) -> Any:
            wide = jnp.promote_types(x.dtype, jnp.float32)
            return function(x.astype(wide), *others).astype(x.dtype)

        return call

    def layer_norm(x: Any, w: Any, b: Any) -> Any:
        return jax.nn.standardize(x, algorithm="stable") * w + b

    def rms_norm(x: Any, w: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w

    def cross_entropy(x: Any, y: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], -1)[:, 0]

    heads = (Floats("b q h d"), Floats("b k h d"), Floats("b k h d"))
    operations = {
        "matmul": Operation(jnp.matmul, FACTORS),
        "softmax": Operation(jax.nn.softmax, (ROWS,)),
        "layer norm": Operation(widened(layer_norm), (ROWS, WEIGHT, WEIGHT)),
        "RMS norm": Operation(widened(rms_norm), (ROWS, WEIGHT)),
        "cross entropy": Operation(widened(cross_entropy), (ROWS, Indices("rows", below="cols"))),
        # On a CPU, XLA cannot compile its backward pass in bfloat16 for some shapes.
        "attention": Operation(jax.nn.dot_product_attention, heads, {"bfloat16": "gradient"}),
        "cumsum": Operation(lambda x: jnp.cumsum(x, -1), (ROWS,)),
        "embedding": Operation(lambda ids, table: table[ids], (TOKENS, ROWS), SUMS_IN_16_BITS),
    }
    for name, operation in operations.items():
        operation.reference = jax.jit(operation.function)
        if name != "attention":  # under jit, XLA's CPU back end refuses its 16-bit products
            operation.function = operation.reference
    return jnp, operations


FRAMEWORKS = {"torch": torch_operations, "jax": jax_operations}


def rejections(operation: Operation, dtype: Any, seeds: range, grad: bool) -> list[str]:
    messages = []
    for seed in seeds:
        try:
            assert_kernel(
                operation.function,
                operation.reference or operation.function,
                *operation.specs,
                dtypes=[dtype],
                seed=seed,
                grad=grad,
                effort="quick",
            )
        except KernelMismatch as mismatch:
            messages.append(str(mismatch))
    return messages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--framework", choices=FRAMEWORKS, action="append")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", action="append", help="an operation's name")
    parser.add_argument("--no-grad", action="store_true", help="compare the outputs only")
    options = parser.parse_args()

    surprises = 0
    for framework in options.framework or FRAMEWORKS:
        module, operations = FRAMEWORKS[framework]()
        for name, operation in operations.items():
            for dtype in DTYPES if name in (options.only or operations) else ():
                inexact, started = operation.inexact.get(dtype), time.process_time()
                grad = not options.no_grad and inexact is None
                seeds = range(1 if inexact == "output" else options.seeds)
                messages = rejections(operation, getattr(module, dtype), seeds, grad)
                seconds = (time.process_time() - started) / len(seeds)
                print(
                    f"{framework:6}{name:19}{dtype:9}{'with gradients' if grad else 'outputs':15}"
                    f"{len(seeds) - len(messages):3} of {len(seeds)} pass, {seconds:.2f} s each"
                    + (f"; its {inexact} is known to be wrong" if inexact else ""),
                    flush=True,
                )
                if messages and inexact != "output":
                    surprises += 1
                    print(messages[0])
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
