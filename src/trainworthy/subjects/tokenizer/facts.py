"""What the tokenizer checks find out, for the checks that build on them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome
from trainworthy.core.registry import check
from trainworthy.models.names import is_builtin
from trainworthy.subjects.checkpoint.facts import Checkpoint
from trainworthy.subjects.machine.platforms import recognize
from trainworthy.subjects.tokenizer.files import TokenLimits, named_tokenizers

if TYPE_CHECKING:
    from trainworthy.subjects.tokenizer.wrappers import Tokenizer

NONE_NAMED = "no --tokenizer and no --model that has one"


class LoadedTokenizer(NamedTuple):
    """A tokenizer that loads and encodes text, from `tokenizer.load`.

    Its subject is `--tokenizer`, or else the model whose own it is.
    """

    name: str
    largest_id: int
    bos_id: int | None
    models: Mapping[str, TokenLimits]  # those that will get its ids
    is_guessed: bool  # it was found in a platform's input folder, and the job may never use it

    def open(self, job: Job) -> Tokenizer:
        """The tokenizer itself, which each process loads once."""
        from trainworthy.subjects.tokenizer.loading import load_tokenizer

        return load_tokenizer(job, self.name)

    def limits(self, job: Job) -> list[TokenLimits]:
        """Those of its models, or with none, those in the files beside it."""
        return list(self.models.values()) or [self.open(job).limits]

    def graded(self, outcome: Outcome) -> Outcome:
        """Make a failure a warning if the tokenizer is only a guess."""
        is_doubtful = self.is_guessed and outcome.status == "fail"
        return replace(outcome, status="warn") if is_doubtful else outcome


class ControlTokens(NamedTuple):
    """From `tokenizer.control`."""

    ids: Mapping[str, int]  # each string is proven to give its id when it is parsed
    plain_ids: Sequence[int]  # of the probe without a control string


def model_limits(job: Job, checkpoints: Mapping[str, Checkpoint]) -> dict[str, TokenLimits]:
    """What each of the job's models expects of the ids that it is given."""
    from trainworthy.models.config import parse

    return {
        model: TokenLimits(parse(model).vocab)
        if is_builtin(model)
        else TokenLimits.of(checkpoints.get(model, Checkpoint()).config)
        for model in job.model
    }


def tokenizer_sources(job: Job) -> tuple[str, ...]:
    """The tokenizers that the job names, or else a hosted platform's input folder to search."""
    if names := named_tokenizers(job):
        return names
    platform = recognize({**os.environ, **job.variables})
    return (str(platform.input_folder),) if platform and platform.input_folder else ()


# In torch's worker, since transformers imports torch, and the model's checks need the tokenizer.
tokenizer_check = partial(
    check, where="torch", skip_if=lambda job: None if tokenizer_sources(job) else NONE_NAMED
)
