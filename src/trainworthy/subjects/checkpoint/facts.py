"""What the checkpoint checks find out about a model, for the checks that build on them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome
from trainworthy.models.names import is_builtin
from trainworthy.subjects.checkpoint import layout
from trainworthy.subjects.checkpoint.headers import Files, LocalFiles
from trainworthy.subjects.checkpoint.layout import ConfigSummary
from trainworthy.subjects.network import hub

BUILTIN = "a built-in model has no files"


class Location(NamedTuple):
    """Where the files of one model or adapter are. With neither, they cannot be read."""

    folder: Path | None = None
    remote: str | None = None  # its Hub id, if it is read from there under --network

    def files(self, variables: hub.Variables) -> Files:
        if not self.remote:
            return LocalFiles(self.folder or Path())
        from trainworthy.subjects.checkpoint.hub_files import hub_files

        return hub_files(self.remote, variables)

    def config_folder(self, variables: hub.Variables) -> AbstractContextManager[Path]:
        """Its folder, or a temporary one with the config files from the Hub."""
        if not self.remote:
            return nullcontext(self.folder or Path())
        from trainworthy.subjects.checkpoint.hub_files import fetched_folder

        return fetched_folder(self.remote, variables, tokenizer=False)

    def has_headers(self) -> bool:
        """Whether the names and shapes of all its weights can be read."""
        if self.remote or not self.folder:
            return bool(self.remote)
        files = LocalFiles(self.folder)
        entries = layout.model_entries(layout.read_json(files, layout.CONFIG) or {})
        weights = layout.find_weights(files, (*entries, *layout.ADAPTER_WEIGHTS))
        return bool(weights and not weights.missing)


@dataclass(kw_only=True)
class Checkpoint:
    """A model's files, from `checkpoint.files`. An adapter's figures include its base.

    A damaged checkpoint has one too, so a check that needs whole files runs `after=` that check.
    """

    name: str = ""
    own: Location = field(default_factory=Location)
    is_adapter: bool = False
    base_name: str | None = None
    base: Location = field(default_factory=Location)
    config: ConfigSummary | None = None  # None if no config file was read
    has_weights: bool = False  # all of them are on this machine
    weight_files: tuple[Path, ...] = ()
    weight_bytes: int = 0
    parameters: int | None = None  # not known of pickles
    tensors: int | None = None
    download_bytes: int | None = None
    damaged: tuple[str, ...] = ()  # the names of files

    @property
    def model(self) -> Location:
        """Where the whole model is: for an adapter, its base."""
        return self.base if self.is_adapter else self.own

    def naming_base(self, outcome: Outcome) -> Outcome:
        """Say that a problem of an adapter's model lies in its base."""
        if not self.is_adapter or outcome.status in ("pass", "skip"):
            return outcome
        return replace(outcome, summary=f"the adapter's base, {self.base_name}: {outcome.summary}")

    def report_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {
            "folder": self.own.folder and str(self.own.folder),
            "has_weights": self.has_weights,
            "is_adapter": self.is_adapter,
            **(asdict(self.config) if self.config else {}),
        }
        if self.weight_files:
            data |= {"weight_files": list(map(str, self.weight_files)), "tensors": self.tensors}
            data |= {"weight_bytes": self.weight_bytes, "parameters": self.parameters}
        if self.is_adapter:
            data |= {"base": self.base_name, "base_remote": self.base.remote}
            data["base_folder"] = self.base.folder and str(self.base.folder)
        if self.own.remote:
            data["remote"] = self.own.remote
        if self.download_bytes is not None:
            data["download_bytes"] = self.download_bytes
        return data


class LoadedConfig(NamedTuple):
    """A whole checkpoint whose config the job's transformers has read, from `checkpoint.config`."""

    checkpoint: Checkpoint


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The model that a config describes, from `checkpoint.weights`, even if that failed."""

    model_class: str
    layers: int | None = None
    is_multimodal: bool = False
    parameters: int | None = None
    position_kind: Literal["learned", "rotary"] | None = None
    positions: int | None = None
    missing: int = 0  # weights that the files lack
    ignored: int = 0  # saved weights that the text model does not use


class ScannedValues(NamedTuple):
    """From `checkpoint.values`, if it found no fault."""

    is_complete: bool  # every file was searched for NaN and zeros; pickles are not


def no_checkpoint(job: Job) -> str | None:
    """The reason to skip the checks of checkpoints, if there is one."""
    if not job.model:
        return "no --model was given"
    return BUILTIN if all(map(is_builtin, job.model)) else None


def headed(outcome: Outcome, name: str, job: Job) -> Outcome:
    """Put the model's name on the group's line, where the figures of several would be a jumble."""
    return outcome.with_data(headline=name) if job.model[1:] and outcome.headline else outcome
