"""Why a command stops before it starts."""


class UsageProblem(Exception):
    """Wrong usage or the wrong machine: the command prints the message and exits with status 2."""
