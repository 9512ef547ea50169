"""Parses the command line and runs one command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from concretize.errors import FuserError

COMMANDS = {
    "demo": "run dynamic fusions over changing shapes, and compare them with eager",
    "explain": "run a script, then rank what made it recompile",
    "report": "rank the recompiles in a saved log",
    "show": "show how a saved fusion concretizes, and its kernels",
    "cache": "inspect, clear, export or import the disk cache",
    "doctor": "print versions, targets, threads and the state of the cache",
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m fuser")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # import only what runs
            module = importlib.import_module(f"fuser.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except (FuserError, OSError) as error:
        print(f"fuser {arguments.command}: {str(error).splitlines()[0]}", file=sys.stderr)
        return 1
