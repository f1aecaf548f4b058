"""A team's own checks, which run beside the built-in ones."""

from pathlib import Path

import trainworthy

SHARDS = Path("data/shards")


@trainworthy.check("acme.shards", after=["machine.disk"])
def shards(job: trainworthy.Job) -> trainworthy.Outcome:
    """All 64 token shards are mounted."""
    count = len(list(SHARDS.glob("*.parquet")))
    if count < 64:
        summary = f"{count} of 64 shards are in {SHARDS}, so the job would miss data."
        return trainworthy.failed(summary, fix=f"mount the dataset at {SHARDS}", count=count)
    return trainworthy.passed("64 shards")
