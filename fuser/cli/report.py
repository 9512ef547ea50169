"""`python -m fuser report LOG`: the triggers in a saved log, ranked by cost."""

import argparse
import sys
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from concretize.errors import ArgumentError
from fuser.diagnostics import logfile, page
from fuser.diagnostics.events import counted, duration, printable
from fuser.diagnostics.report import Report

_MAX_NAMED_LINES = 10


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="PAGE", help="also write one HTML page")
    parser.add_argument(
        "--top", type=int, default=20, metavar="N", help="print N triggers (default: 20)"
    )


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, help="a file written under FUSER_LOG_FILE")
    add_output_options(parser)


def present(report: Report, title: str, arguments: argparse.Namespace) -> None:
    console = Console()

    def show(indent: int, text: object, style: str = "") -> None:
        """A `Text` is never read as markup. Only a terminal wraps, so that `grep` finds lines."""
        plain = printable(str(text)).encode(console.encoding, "replace").decode(console.encoding)
        if console.is_terminal:
            console.print(Padding.indent(Text(plain, style), indent))
        else:
            console.print(Text(" " * indent + plain), soft_wrap=True)

    show(0, f"{title}: {report.summary}", "bold")
    triggers, top = report.triggers(), max(arguments.top, 0)
    for rank, trigger in enumerate(triggers[:top], 1):
        cost = (
            f"{duration(trigger.seconds)}, {counted(trigger.kernels_compiled, 'kernel')} compiled"
        )
        show(
            0,
            f"\n{rank}. {trigger.function}: {trigger.level} x{len(trigger.events)}, {cost}",
            "bold",
        )
        if trigger.source:
            show(3, trigger.source, "cyan")
        for example in trigger.examples:
            show(5, example)
        for piece in trigger.advice:
            show(3, f"advice: {piece}", "green")
    if len(triggers) > top:
        show(0, f"\nand {counted(len(triggers) - top, 'cheaper trigger')}", "dim")
    if arguments.html:
        arguments.html.write_text(page.render(report, title), "utf-8", "backslashreplace")
        show(0, f"\nWrote {arguments.html}")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.log
    if arguments.html and arguments.html.resolve() == path.resolve():
        raise ArgumentError(f"--html would overwrite the log, {path}.")
    report, damaged, cut_short = logfile.read(path)
    problems = [f"line {number} of {path} is damaged: {why}." for number, why in damaged.items()]
    if problems and not report.events:
        raise ArgumentError(f"no event could be read; {printable(problems[0])}")
    present(report, path.name, arguments)
    if len(problems) > _MAX_NAMED_LINES:
        problems[_MAX_NAMED_LINES:] = [f"so are {len(problems) - _MAX_NAMED_LINES} more lines."]
    if cut_short:
        problems.append(f"line {cut_short} of {path} is cut short, and was left out.")
    for problem in problems:
        print(f"fuser report: {printable(problem)}", file=sys.stderr)
    return 1 if damaged else 0
