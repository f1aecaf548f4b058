"""What `fit.memory` finds out about a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from trainworthy.core.job import Job

if TYPE_CHECKING:
    from trainworthy.subjects.fit.gpu_options import GpuOption
    from trainworthy.subjects.fit.predict import Prediction
    from trainworthy.subjects.fit.records import Outline, Trace
    from trainworthy.subjects.fit.remedies import Remedy
    from trainworthy.subjects.fit.target import Target
    from trainworthy.subjects.fit.throughput import Speed
    from trainworthy.subjects.model.media import Media


class Footprint(NamedTuple):
    """What a model takes outside its device, for `fit.ram` and `fit.disk`."""

    load_bytes: int
    saved_weight_bytes: int
    checkpoint_bytes: int  # with the optimizer's state
    on_gpu: bool = True
    is_dtype_assumed: bool = False


@dataclass(frozen=True)
class Question:
    """What was asked, and how much of the job is known."""

    job: Job  # with every option that was assumed
    target: Target
    is_planning: bool = True  # the options are the whole job, and not what a preflight was told
    is_named: bool = True  # else a pass takes only its group's line
    assumed: tuple[str, ...] = ()  # options that were not given
    unmodeled: tuple[str, ...] = ()
    may_save_state: bool = False  # else what is unmodeled saves only activations
    is_multimodal: bool = False  # its config has an encoder of images or audio


@dataclass(frozen=True)
class Plan:
    outline: Outline
    prediction: Prediction
    trace: Trace | None = None  # None for a lower bound
    media: Media | None = None
    max_batch_size: int | None = None
    remedies: Sequence[Remedy] = ()
    speed: Speed | None = None
    gpu_options: Sequence[GpuOption] = ()
