"""What the probes of one dtype measure on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Declined:
    """The kernel does not offer itself for this device or dtype."""

    declined: str


@dataclass(frozen=True)
class Raised:
    raised: str


@dataclass(frozen=True)
class Distance:
    """One output or gradient against float64. The errors are None if it is not finite."""

    dtype: str  # whose limits it is held to
    error: float | None  # norm-wise
    element: float | None  # the worst one's
    is_gradient: bool = False


@dataclass(frozen=True)
class Measured:
    parts: Mapping[str, Distance]  # by their names in a message
    strict: "Measured | None" = None  # after a miss: again, with rounded partial sums forbidden


@dataclass(frozen=True)
class Summed:
    """The accumulator's probe. A sum is None if it is not finite."""

    sum: float | None
    strict_sum: float | None = None  # after a miss: again, with rounded partial sums forbidden


NotRun = Declined | Raised
Reading = Measured | NotRun


@dataclass(frozen=True)
class DefaultAttention:
    """Attention as a job calls it, with no backend forced."""

    backends: tuple[str, ...]  # those that the framework chooses, if it tells
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class DtypeReadings:
    matmul: Reading
    accumulator: Summed | NotRun | None = None
    slowdown: float | None = None  # a matmul's time over fp32's
    default_precision_error: float | None = None  # of fp32 as JAX jobs get it
    attention: Mapping[str, Reading] = field(default_factory=dict)  # by the backend forced
    default_attention: DefaultAttention | None = None


# A fact is found by its type, so each dtype's check gives its own.
class Fp32Probe(NamedTuple):
    readings: DtypeReadings


class Bf16Probe(NamedTuple):
    readings: DtypeReadings


class Fp16Probe(NamedTuple):
    readings: DtypeReadings
