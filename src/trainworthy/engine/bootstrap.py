"""The first steps of a worker, before anything else is imported."""

import faulthandler
import os
import signal
import sys

from trainworthy.engine.keeper import fork_keeper

MAY_LOAD_TORCH = "may-load-torch"  # an argument before the package's path

# Given to `python -c`. It must parse in any Python, to tell us that it is too old. It loads our
# package alone, by its path: the job must never see our site-packages.
SOURCE = """\
import sys
if sys.version_info < (3, 10):
    print('\\n@trainworthy {"kind": "too-old", "version": "%d.%d"}' % sys.version_info[:2])
    sys.exit()
if sys.path[:1] == [""]:
    del sys.path[0]
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("trainworthy", sys.argv.pop())
sys.modules["trainworthy"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["trainworthy"])
from trainworthy.engine.bootstrap import start
start()
"""


def start() -> None:
    # The standard streams become private pipes, because libraries print and prompt.
    requests, channel = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    fork_keeper(requests, channel, may_load_torch=sys.argv.pop() == MAY_LOAD_TORCH)

    faulthandler.enable(channel)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        import resource

        # A crash is a finding; it must not leave a core file in the user's folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))

    from trainworthy.util.interpreter import collect_garbage_rarely

    collect_garbage_rarely()

    from trainworthy.engine.worker import serve

    serve(requests, channel)
    os._exit(0)  # tearing the interpreter down takes a fifth as long as importing torch
