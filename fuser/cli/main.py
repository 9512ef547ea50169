"""Parses the command line and runs one command."""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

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
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # argparse would take -1e-3 and -inf for options.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")

    def error(self, message: str) -> NoReturn:
        """One line, as for every other failure."""
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def _cause(error: FuserError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename is not None:
        return f"{error.filename!r}: {error.strerror}."
    return str(error).partition("\n")[0]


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
    if arguments.command != "explain" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a script's own output is left alone
    try:
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (FuserError, OSError) as error:
        print(f"fuser {arguments.command}: {_cause(error)}", file=sys.stderr)
        return 1
