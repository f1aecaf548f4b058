"""What any check answers when a library that it needs is installed, but does not import."""

import os
import sys

from trainworthy.context import Context, Progress
from trainworthy.errors import describe_error
from trainworthy.job import Job
from trainworthy.outcome import Outcome, blocked, failed
from trainworthy.report import cause_of_block

# The checks that may meet a broken package first. Their data name it as `broken`.
_REPORTERS = ("imports.modules", "torch.import", "checkpoint.config", "tokenizer.load")
_LIBRARY_PATH = "LD_LIBRARY_PATH"


def unimportable(library: str, error: BaseException, job: Job, context: Context) -> Outcome:
    """A failure that names the cause, or a skip if an earlier check has failed for the same.

    Healthy runs must not wait for those checks, so the failure asks to be judged again after them.
    """
    from trainworthy.diagnosis.causes import find_cause, read_setup
    from trainworthy.probes.import_process import Failure

    failure = Failure.of(error)
    module = next(iter(failure.modules), library)
    broken = (failure.missing or module).partition(".")[0]
    for results in context.earlier.values():
        for result in results:
            if result.data.get("broken") == broken and (cause := cause_of_block(result)):
                return blocked(cause)
    if not failure.missing and _imports_without_library_path(library, job, context.progress):
        summary = (
            f"{library} loads the wrong library from {_LIBRARY_PATH}={os.environ[_LIBRARY_PATH]}, "
            f"and imports without it, so the job cannot start: {describe_error(error)}"
        )
        fix = f"unset {_LIBRARY_PATH}"
    else:
        _, words, fix = find_cause(failure, module, read_setup(job.python, [failure], [library]))
        summary = f"{library} is installed but does not import, so the job cannot start: {words}."
    return failed(summary, fix=fix, cause=describe_error(error), broken=broken, awaits=_REPORTERS)


def _imports_without_library_path(library: str, job: Job, progress: Progress) -> bool:
    """A lazy package imports whatever its state, so it must also fail with the variable."""
    if not os.environ.get(_LIBRARY_PATH):
        return False
    from trainworthy.facts.ecosystem import ML_PACKAGES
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
