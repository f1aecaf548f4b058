"""How many steps the real run takes, as far as its running loops show."""

from __future__ import annotations

from collections.abc import Sequence

from ..progress import progress
from .loops import Loop, sequences_of


def total_steps(loops: Sequence[Loop], has_run_out: bool = False) -> int | None:
    """`loops` are those that are running, outermost first. The last has just ended a round."""
    inner = loops[-1]
    rate = inner.rate_of("step")
    if not rate:
        return None
    last_of_job = _steps_to_end(inner, "job")
    ends = [0] if has_run_out else [_steps_of_data(inner), _steps_to_end(inner, "loop")]
    if inner.root is None and loops[1:]:  # the `break` of an inner `while True` ends one epoch
        ends, last_of_job = [*ends, last_of_job], None
    left = min((steps for steps in ends if steps is not None), default=None)
    if left is None and last_of_job is None:
        left = max(_steps_to_changes(inner), default=None)  # `is_last = step == max_steps`
    for outer in reversed(loops[:-1]):
        sizes = [sequence.remaining() for sequence in sequences_of(outer)]
        if left is None or not sizes:
            left = None
            break
        left += min(sizes) * (outer.rate_of("step") or progress.step + left - outer.step)
    left = min((steps for steps in (left, last_of_job) if steps is not None), default=None)
    return None if left is None else progress.step + left


def _steps_of_data(loop: Loop) -> int | None:
    """A loop over a range ends with that range, whatever loader its body reads from."""
    tracks = [track for track in loop.tracks if track.follower in loop.own and track.changes]
    if loop.root is not None and all(track.follower.remaining() is None for track in tracks):
        tracks = [track for track in loop.tracks if track.changes]
    sizes = [(track.follower.remaining(), track.rate) for track in tracks]
    rounds = min((-(-size // rate) for size, rate in sizes if size is not None), default=None)
    return None if rounds is None else rounds * loop.rate_of("step")


def _steps_to_end(loop: Loop, what: str) -> int | None:
    return min(_steps_to_changes(loop, what), default=None)


def _steps_to_changes(loop: Loop, what: str | None = None) -> list[int]:
    steps = []
    for series in loop.series.values():
        last = series.end_round()
        if last is not None and series.test.site.ends == what and type(series.test.limit) is int:
            # The test of a `while` ends it before that round's step, and most others after it.
            rounds = last - loop.rounds + (loop.root is not None or what != "loop")
            steps.append(rounds * loop.rate_of("step"))
    return steps
