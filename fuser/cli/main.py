"""Parses the command line and runs one command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from concretize.errors import FuserError

COMMANDS = {
    "demo": "run dynamic fusions over changing shapes, and compare them with eager",
    "explain": "run a script, then rank what made it recompile",
    "report": "rank the recompiles in a saved log",
    "show": "show how a saved fusion concretizes, and its kernels",
    "cache": "inspect, clear, export or import the disk cache",
    "doctor": "print versions, targets, threads and the state of the cache",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, as for every other failure."""
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def main(argv: Sequence[str]) -> int:
    parser = _Parser(prog="python -m fuser")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # import only what runs
            module = importlib.import_module(f"fuser.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.command == "show":  # argparse ends a list of inputs at the first option
        arguments = commands.choices["show"].parse_intermixed_args(argv[1:])
        arguments.command = "show"
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return int(arguments.run(arguments) or 0)
    except (FuserError, OSError) as error:
        print(f"fuser {arguments.command}: {str(error).splitlines()[0]}", file=sys.stderr)
        return 1
