"""`python -m fuser demo`"""

import argparse

from rich.console import Console

from fuser.demo.fusions import run_fusions
from fuser.demo.transformer import run_transformer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calls", type=int, default=300, help="shapes for each fusion")


def run(arguments: argparse.Namespace) -> None:
    console = Console(highlight=False)
    console.print(run_fusions(max(arguments.calls, 1)))
    with console.status("fuser.jit is tracing a transformer"):
        report = run_transformer()
    console.print(report)
