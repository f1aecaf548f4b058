"""Rounding that leans one way. It stays inside any sound tolerance, so it is found by counting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trainworthy.testing.precision import Array, Precision

_MIN_SAMPLE = 200
_LARGE_SAMPLE = 8000
_MIN_SHARE = 0.2  # a constant rounded to bfloat16 moves up to 6% of fp8 results
_MIN_ONE_SIDED = 0.97


@dataclass(frozen=True)
class Bias:
    share: float  # of the results, which differ from the reference in one direction
    is_toward_zero: bool
    is_truncation: bool
    is_uniform: bool  # about half are off in each eighth of a binade, in a large sample


def truncated_share(got: Array, want: Array, dtype: Precision) -> float:
    """Among the results that rounding would move away from zero, the share cut toward it."""
    cut = dtype.round(want, np.trunc)
    telling = (cut != dtype.round(want)) & _is_normal(want, dtype)
    share = float(np.mean(got[telling] == cut[telling])) if telling.any() else 0.0
    is_sample = share > 0.5 and np.unique(want[telling]).size >= _MIN_SAMPLE
    return share if is_sample and not _is_scaled(got, want, cut, dtype) else 0.0


def _is_scaled(got: Array, want: Array, cut: Array, dtype: Precision) -> bool:
    """Whether one factor just below 1, such as a norm's rounded scale, explains more results."""
    counted = _is_normal(want, dtype) & np.isfinite(got)
    got, want, cut = got[counted], want[counted], cut[counted]
    scaled = dtype.round(want * (abs(got).sum() / abs(want).sum()))
    return bool(np.count_nonzero(got == scaled) > np.count_nonzero(got == cut))


def find_bias(got: Array, nearest: Array, dtype: Precision) -> Bias | None:
    """Compare with results that are rounded already, where `truncated_share` sees nothing."""
    if np.count_nonzero(got != nearest) < _MIN_SHARE * _MIN_SAMPLE:
        return None
    counted = _is_normal(nearest, dtype) & np.isfinite(got)
    got, nearest = abs(got[counted]), abs(nearest[counted])
    low, high = got < nearest, got > nearest
    is_toward_zero = bool(low.sum() > high.sum())
    off = low if is_toward_zero else high
    if got.size < _MIN_SAMPLE or off.mean() < _MIN_SHARE or np.unique(nearest[off]).size < 4:
        return None
    if off.sum() < _MIN_ONE_SIDED * (low | high).sum():
        return None
    is_truncation = is_toward_zero and _looks_truncated(got, nearest, dtype)
    eighths = (np.frexp(nearest)[0] * 16 - 8).astype(int)
    shares = np.bincount(eighths, off, 8) / np.maximum(np.bincount(eighths, minlength=8), 1)
    is_uniform = got.size >= _LARGE_SAMPLE and bool((abs(shares - 0.5) < 0.13).all())
    return Bias(float(off.mean()), is_toward_zero, is_truncation, is_uniform)


def _looks_truncated(got: Array, nearest: Array, dtype: Precision) -> bool:
    """Truncation takes one step off half of the results, whatever their mantissa.

    A factor just below 1 moves 1.4 times as many in the upper half of a binade as in the lower.
    """
    low = got < nearest
    is_one_step = (got + dtype.spacing(got) == nearest)[low].all()
    is_upper = np.frexp(nearest)[0] >= 0.75
    if not is_one_step or is_upper.all() or not is_upper.any():
        return False
    return bool(0.3 < low.mean() < 0.65 and low[is_upper].mean() < 1.2 * low[~is_upper].mean())


def _is_normal(values: Array, dtype: Precision) -> Array:
    return np.asarray((abs(values) > dtype.min_normal) & (abs(values) < dtype.max))
