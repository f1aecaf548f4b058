"""Flags that a script declares for itself, under the usual names. Their meaning is assumed."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from trainworthy.launch.reading import Reading, Setting, Settings
from trainworthy.launch.table import Convert, count, count_from_zero, text

_ROWS = r".*\.(jsonl?|csv|tsv|parquet|arrow|txt|npy|bin)(\.gz)?"
_CHECKPOINT_FOLDERS = ("ckpt_dir", "checkpoint_dir", "checkpoints_dir")


def _file_of_rows(value: object) -> list[str] | None:
    """A folder may be one that the script downloads into."""
    return [name] if (name := text(value)) and re.fullmatch(_ROWS, name) else None


_USUAL: dict[str, tuple[str, Convert]] = {
    **dict.fromkeys(("batch_size", "micro_batch_size"), ("batch_size", count)),
    **dict.fromkeys(("seq_len", "seq_length", "sequence_length"), ("seq_len", count)),
    **dict.fromkeys(("num_workers", "workers"), ("loader_workers", count_from_zero)),
    **dict.fromkeys(("data", "data_path", "data_file", "train_data"), ("data", _file_of_rows)),
    **dict.fromkeys((*_CHECKPOINT_FOLDERS, "save_dir", "outdir", "out_dir"), ("output_dir", text)),
    **dict.fromkeys(("resume", "resume_from", "resume_path"), ("resume", text)),
}


def read_own_flags(flags: Settings, declared: Collection[str], reading: Reading) -> None:
    """Those that are read leave `flags`."""
    for name, (fact, convert) in _USUAL.items():
        found = flags.get(name)
        if not found or found.key not in declared or found.needs_shell:
            continue
        try:
            value = convert(found.value)
        except ValueError:
            continue
        if value is None or (fact == "resume" and not _is_resumable(found, reading)):
            continue
        if name in _CHECKPOINT_FOLDERS and _is_read_only(reading.path(value)):
            continue  # it holds the model to start from
        del flags[name]
        reading.assume(fact, value, "by the names of the script's own flags")
        reading.guessed.add(fact)
        if name in _CHECKPOINT_FOLDERS:
            reading.learn("keeps_checkpoints", True, found)


def _is_read_only(folder: str) -> bool:
    return os.path.exists(folder) and not os.access(folder, os.W_OK)


def _is_resumable(found: Setting, reading: Reading) -> bool:
    """Many scripts start afresh if the path is not there, and some take a word such as `auto`."""
    if os.path.exists(path := reading.path(found.value)):
        return True
    if re.search(r"[./]", found.value) and "://" not in found.value:
        reading.missing.append((found.source, "checkpoint", path))
    return False
