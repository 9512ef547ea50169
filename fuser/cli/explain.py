"""`python -m fuser explain script.py [args]`: runs a script, then ranks what made it recompile."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

from concretize.errors import ArgumentError
from fuser.cli.report import add_output_options, present
from fuser.diagnostics.audience import watch

_MAX_EVENTS = 20_000
_INTERRUPTED = 130


def configure(parser: argparse.ArgumentParser) -> None:
    add_output_options(parser)
    parser.add_argument("script", type=Path, help="run as `python script.py` would run it")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script, options too")


def _run_script(script: Path, args: list[str]) -> int:
    """Gives the status that Python would exit with."""
    argv, path = sys.argv, list(sys.path)
    sys.argv, sys.path[0] = [str(script), *args], str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:  # which is how a server is stopped
        return _INTERRUPTED
    except Exception as error:  # noqa: BLE001  (the script's own, shown as Python would show it)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        sys.argv, sys.path[:] = argv, path
    return 0


def run(arguments: argparse.Namespace) -> int:
    script, html = arguments.script, arguments.html
    if not script.is_file():
        raise ArgumentError(f"there is no script {script}.")
    if html:
        arguments.html = html = html.resolve()  # the script may change folders
        if html == script.resolve():
            raise ArgumentError(f"--html would overwrite the script, {script}.")
        if html.is_dir() or not html.parent.is_dir():
            raise ArgumentError(f"--html must name a file in a folder that exists, not {html}.")
    with watch(limit=_MAX_EVENTS, graphs=html is not None) as report:
        status = _run_script(script, arguments.args)
    sys.stdout.flush()
    present(report, script.name, arguments)
    return status
