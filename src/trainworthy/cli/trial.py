"""`trainworthy trial`: a few real training steps."""

from __future__ import annotations

import sys
from argparse import Namespace

from trainworthy.cli import check
from trainworthy.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    check.add_arguments(parser, "trial")


def run(arguments: Namespace) -> int:
    job = check.job_for_one_check("speed.trial", arguments)
    return check.check_and_report(job, arguments, sys.stdout)
