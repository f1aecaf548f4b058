"""A run's log folder, read for its charts. The run may still be writing to it."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainworthy.core.errors import UsageError
from trainworthy.util.units import GIB, MIB, figure, format_size

MAX_METRICS_BYTES = GIB
_MAX_LINE_CHARS, _MAX_ALERTS = MIB, 20
_MAX_POINTS = 4000  # of a curve; past it, each stretch keeps only its lowest and its highest
_LOG_SCALE_RATIO = 20
_DECODER = json.JSONDecoder()  # it reads a record whatever follows it, such as a comma

Point = tuple[int, float]


class Mark(NamedTuple):
    """An alert."""

    step: int
    summary: str
    fix: str = ""
    kind: str = ""


@dataclass
class Curve:
    name: str
    points: list[Point] = field(default_factory=list)
    nan_since: int | None = None  # the first of the last steps, if those have no finite value

    def add(self, step: int, value: float) -> None:
        self.nan_since = None
        del self.points[bisect_left(self.points, (step, -math.inf)) :]  # a resume repeats steps
        self.points.append((step, value))
        if len(self.points) > _MAX_POINTS:
            self._thin()

    def _thin(self) -> None:
        first, last = self.points[0], self.points[-1]
        stretches: dict[int, list[Point]] = {}
        for point in self.points:
            at = (point[0] - first[0]) * (_MAX_POINTS // 4) // (last[0] - first[0] + 1)
            stretches.setdefault(at, []).append(point)
        extremes = (pick(s, key=lambda p: p[1]) for s in stretches.values() for pick in (min, max))
        self.points = sorted({first, *extremes, last})


class Chart:
    """Curves on one scale, which is logarithmic where a loss spans orders of magnitude."""

    def __init__(self, title: str, curves: list[Curve], label: Callable[[float], str]) -> None:
        self.title, self.curves, self.label = title, curves, label
        values = [value for curve in curves for _, value in curve.points]
        low, high = min(values), max(values)
        self.is_log = title == "loss" and low > 0 and high > _LOG_SCALE_RATIO * low
        if title != "loss":  # from 0, or noise would fill the chart
            low = min(low, 0)
        low, high = self._scaled(low), self._scaled(high)
        span = max(high - low, abs(high) / 1000, 1e-100) if high or low else 1
        unit = 1024 ** int(math.log(max(span, 1), 1024)) if title == "memory" else 1
        gap = _round_gap(span / unit / (6 if title == "loss" else 4)) * unit
        gap = math.ceil(gap) if self.is_log else gap
        first = math.floor(low / gap)
        self._levels = [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]

    @property
    def caption(self) -> str:
        last = (
            f"{curve.name} {'NaN' if curve.nan_since else self.label(curve.points[-1][1])}".strip()
            for curve in self.curves
        )
        return "last: " + ", ".join(last) + ("; log scale" if self.is_log else "")

    def ticks(self) -> Iterator[tuple[float, str]]:
        """Yield the height and the label of each round value."""
        for number, level in enumerate(self._levels):
            value = 10.0 ** min(level, 308) if self.is_log else level
            yield number / (len(self._levels) - 1), self.label(value)

    def height_of(self, value: float) -> float:
        """Return the value's place, from 0 at the bottom to 1 at the top."""
        return (self._scaled(value) - self._levels[0]) / (self._levels[-1] - self._levels[0])

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self.is_log else value


def _round_gap(least: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= least), 10 * power)


@dataclass
class RunHistory:
    name: str
    first_step: int
    last_step: int
    charts: list[Chart]
    marks: list[Mark]

    def place_of(self, step: int) -> float:
        """Return the step's place, from 0 at the left to 1 at the right."""
        return min(max((step - self.first_step) / (self.last_step - self.first_step or 1), 0), 1)

    def ticks(self, most: int) -> range:
        """Return round steps to label, with at most that many gaps between them."""
        gap = round(_round_gap(max((self.last_step - self.first_step) / most, 1)))
        return range(-(-self.first_step // gap) * gap, self.last_step + 1, gap)


def read_history(folder: Path, mask: Callable[[str], str]) -> RunHistory | None:
    """Return None if no step has been logged. `mask` removes secrets from text."""
    curves = {key: Curve(name) for key, name in _CURVES.items()}
    marks = [
        Mark(step, *(mask(str(record.get(key, ""))) for key in ("summary", "fix", "kind")))
        for step, record in _records(folder / "alerts.jsonl")
    ][-_MAX_ALERTS:]
    spikes = [mark.step for mark in marks if mark.kind == "spike"]
    loss = curves["loss"]
    steps: list[int] = []
    for step, record in _records(folder / "metrics.jsonl"):
        steps[:] = [min([step, *steps]), step]
        for spike in spikes:  # a log's mean would hide it
            if loss.points and loss.points[-1][0] < spike <= step and _is_drawn(record, "loss_max"):
                loss.add(spike, record["loss_max"])
                record = record | {"loss": record["loss_max"]} if spike == step else record
        for key, curve in curves.items():
            if _is_drawn(record, key):
                curve.add(step, record[key])
            elif key.endswith("loss") and key in record and curve.points:
                curve.nan_since = curve.nan_since or step
    if not steps:
        return None
    if (since := loss.nan_since) and not marks:  # an earlier release wrote no alerts
        marks = [Mark(since, f"The loss is NaN or missing from step {since:,} on.")]
    ends = [curve.points[-1][0] for curve in curves.values() if curve.points]
    last_step = max([steps[1], *ends, *(mark.step for mark in marks)])
    return RunHistory(mask(str(folder)), steps[0], last_step, list(_charts(curves)), sorted(marks))


_SPEEDS = {
    "tokens_per_second": "speed (tokens/s)",
    "samples_per_second": "speed (samples/s)",
    "step_seconds": "speed (seconds a step)",
}
_CURVES = {
    "loss": "train",
    "val_loss": "validation",
    **dict.fromkeys(_SPEEDS, ""),
    "memory_active_bytes": "in use",
    "memory_reserved_bytes": "reserved",
}


def _is_drawn(record: dict[str, Any], key: str) -> bool:
    return isinstance(value := record.get(key), int | float) and abs(value) < 1e300


def _charts(curves: dict[str, Curve]) -> Iterator[Chart]:
    speed = next((key for key in _SPEEDS if curves[key].points), "step_seconds")
    for title, keys, label in (
        ("loss", ("loss", "val_loss"), "{:.4g}".format),
        (_SPEEDS[speed], (speed,), figure),
        ("memory", ("memory_active_bytes", "memory_reserved_bytes"), format_size),
    ):
        if drawn := [curves[key] for key in keys if curves[key].points]:
            yield Chart(title, drawn, label)


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the whole records of a JSON Lines file, if it is there. A torn line is passed over."""
    if not path.is_file():
        return
    try:
        if path.stat().st_size > MAX_METRICS_BYTES:
            raise UsageError(f"{path} is over the limit of {format_size(MAX_METRICS_BYTES)}")
        with path.open(encoding="utf-8", errors="ignore") as file:
            while line := file.readline(_MAX_LINE_CHARS):
                try:
                    record = _DECODER.raw_decode(line[line.find("{") :].replace("\0", ""))[0]
                except (ValueError, RecursionError):
                    continue
                step = record.get("step") if isinstance(record, dict) else None
                if isinstance(step, int | float) and 0 <= step < 2**63:
                    yield int(step), record
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
