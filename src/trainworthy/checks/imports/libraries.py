"""What any check answers when a library that it needs does not import.

An earlier check may have failed for the same cause. Healthy runs must not wait for those checks,
so a failure asks, by `awaits`, to be judged again once they have ended.
"""

import os
import re
import sys

from trainworthy import fixes
from trainworthy.context import Context, Progress
from trainworthy.errors import describe_error
from trainworthy.facts.distributions import normalise
from trainworthy.facts.ecosystem import ML_PACKAGES, PROJECT_OF
from trainworthy.job import Job
from trainworthy.outcome import Outcome, blocked, failed
from trainworthy.report import cause_of_block

_PINS = "packages.requirements"
# These may meet a broken package first. Their data name it as `broken`.
_EARLIER = (_PINS, "imports.modules", "torch.import", "checkpoint.config", "tokenizer.load")
_LIBRARY_PATH = "LD_LIBRARY_PATH"


def absent(library: str, job: Job, context: Context) -> Outcome:
    """For a library that the job uses."""
    summary = f"the job uses {library}, which is not installed for {job.python}."
    fix = fixes.pip_install(job.python, library)
    return _reported(context, library) or failed(summary, fix=fix, awaits=[_PINS])


def unimportable(library: str, error: BaseException, job: Job, context: Context) -> Outcome:
    """For one that is installed: a failure that names the cause, or a skip that names the check."""
    from trainworthy.diagnosis.causes import find_cause, read_setup
    from trainworthy.probes.import_process import Failure

    failure = Failure.of(error)
    module = next(iter(failure.modules), library)
    broken = (failure.missing or module).partition(".")[0]
    refused = re.split(r"[^\w.-]", failure.message)[0]  # as in "tokenizers>=0.22 is required"
    if skip := _reported(context, broken, refused):
        return skip
    if not failure.missing and _imports_without_library_path(library, job, context.progress):
        broken, fix = _LIBRARY_PATH, f"unset {_LIBRARY_PATH}"
        summary = (
            f"{library} loads the wrong library from {_LIBRARY_PATH}={os.environ[_LIBRARY_PATH]}, "
            f"and imports without it, so the job cannot start: {describe_error(error)}"
        )
    else:
        _, words, fix = find_cause(failure, module, read_setup(job.python, [failure], [library]))
        summary = f"{library} is installed but does not import, so the job cannot start: {words}."
    outcome = failed(summary, fix=fix, cause=describe_error(error), broken=broken, awaits=_EARLIER)
    return _reported(context, broken) or outcome


def _reported(context: Context, broken: str, *others: str) -> Outcome | None:
    """A skip if this is known to be broken, or if a pin on it or on one of the others is unmet."""
    projects = {PROJECT_OF.get(name, normalise(name)) for name in (broken, *others)}
    for results in context.earlier.values():
        for result in results:
            is_pin = result.id == _PINS and result.data.get("package") in projects
            if (is_pin or result.data.get("broken") == broken) and (
                cause := cause_of_block(result)
            ):
                return blocked(cause)
    return None


def _imports_without_library_path(library: str, job: Job, progress: Progress) -> bool:
    """A lazy package imports whatever its state, so it must also fail with the variable."""
    if not os.environ.get(_LIBRARY_PATH):
        return False
    from trainworthy.probes.import_process import ImportProcess

    def fails(variables: dict[str, str]) -> bool:
        with ImportProcess(
            sys.path, job.timeout, variables=variables, progress=progress
        ) as process:
            names = ML_PACKAGES.get(library, ())
            return bool(
                process.ask("import", library, names, doing=f"importing {library} again").failure
            )

    without = {name: value for name, value in os.environ.items() if name != _LIBRARY_PATH}
    return not fails(without) and fails(dict(os.environ))
