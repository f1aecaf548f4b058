import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        print(
            f"trainworthy: it needs Python 3.10 or newer, not {sys.version.split()[0]}",
            file=sys.stderr,
        )
        sys.exit(2)
    # `-m` puts the working directory first, where a user's `json.py` would pose as the library's.
    if sys.path and sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from trainworthy.cli.main import main

    sys.exit(main())
