"""Facts about the job's interpreter."""

from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome, passed
from trainworthy.core.registry import FRAMEWORKS, check
from trainworthy.subjects.packages.environment import JobPython
from trainworthy.util.interpreter import describe_interpreter, has_code


@check("facts.python", gives=JobPython)
def python(job: Job) -> Outcome:
    """The interpreter's version, search path and marker variables, and its frameworks."""
    frameworks = [name for name in FRAMEWORKS if has_code(name)]
    found = JobPython(**describe_interpreter(), frameworks=frameworks)
    return passed(**found._asdict()).giving(found)
