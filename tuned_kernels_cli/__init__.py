"""The `tuned-kernels` command.

A console script does not put the current folder on the path, so it reaches our `tuner` and
`conformance` even from a folder that has modules of those names.
"""

from __future__ import annotations

import sys

_USAGE = """\
usage: tuned-kernels conformance [OPTIONS]    check kernels, as python -m conformance does
       tuned-kernels tuner [OPTIONS]          tune them, as python -m tuner does"""


def main() -> int:
    command, *arguments = sys.argv[1:] or [""]
    if command == "conformance":
        from conformance.__main__ import main as check

        return check(arguments)
    if command == "tuner":
        from tuner.cli.main import main as tune

        return int(tune(arguments, prog_name="tuned-kernels tuner") or 0)
    wants_help = command in ("-h", "--help")
    print(_USAGE, file=sys.stdout if wants_help else sys.stderr)
    return 0 if wants_help else 2
