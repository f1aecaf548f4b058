"""`topk_ids` against top-k over random scores, and E5M6 encoding against NumPy's float16 cast."""

import sys
import time
from functools import partial

import gfloat
import numpy as np
import torch
from oracles import GFLOAT_E5M6
from timing import side_by_side, verdict

from trainworthy.formats import E5M6
from trainworthy.testing import moe_cases, topk_ids


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def topk_of_scores(case):
    ids = torch.rand(case.tokens * case.ranks, case.experts * case.ranks).topk(case.top_k).indices
    ids[ids >= case.experts] = -1
    return ids[(ids >= 0).any(1)]


def with_gfloat(x):
    return gfloat.encode_ndarray(GFLOAT_E5M6, gfloat.round_ndarray(GFLOAT_E5M6, x, sat=True))


def ratio(ours, baseline, argument, pairs=9):
    timers = (partial(timed, function, argument) for function in (ours, baseline))
    return side_by_side(*timers, pairs)[0]


def main() -> int:
    shares = [ratio(topk_ids, topk_of_scores, case, pairs=3) for case in moe_cases(full=False)]
    x = np.random.default_rng(0).standard_normal(1 << 22, dtype=np.float32)
    met = [
        verdict("topk_ids against scores, worst case", max(shares), at_most=0.1),
        verdict("topk_ids against scores, best case", min(shares)),
        verdict("E5M6.encode against float16", ratio(E5M6.encode, np.float16, x), at_most=3),
        verdict("gfloat against float16", ratio(with_gfloat, np.float16, x, pairs=3)),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
