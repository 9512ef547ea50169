"""The log file: JSON Lines, one event a line, each with its format version."""

import codecs
import json
import os
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import from_json

from concretize.errors import ArgumentError
from fuser.diagnostics.events import FORMAT, Event
from fuser.diagnostics.report import Report


def append(path: Path, event: Event) -> None:
    """One write for each line, so that the processes of a job can share a file."""
    line = event.model_dump_json(exclude_none=True).encode() + b"\n"
    with open(path, "a+b" if path.is_file() else "ab", buffering=0) as file:
        if file.readable() and file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed writer's last line must not spoil this one
                line = b"\n" + line
        file.write(line)


class Log(NamedTuple):
    report: Report
    damaged: dict[int, str]
    """What is wrong with each line that was skipped, by number."""
    cut_short: int | None
    """The number of the last line, if it was never finished."""


def _lines(data: bytes) -> list[bytes]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell redirects
        data = data.decode("utf-16", errors="replace").encode()
    return [line.removeprefix(codecs.BOM_UTF8) for line in data.splitlines()]


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"`{'.'.join(map(str, first['loc']))}`: {first['msg']}" if first["loc"] else first["msg"]


def read(path: Path) -> Log:
    numbered = [(n, line) for n, line in enumerate(_lines(path.read_bytes()), 1) if line.strip()]
    events, damaged, cut_short = [], {}, None
    for number, line in numbered:
        try:
            saved = json.loads(line.decode())
        except (ValueError, RecursionError):
            if number == numbered[-1][0] and line.startswith(b"{") and _is_unfinished(line):
                cut_short = number
            else:
                damaged[number] = "it is not JSON"
            continue
        version = saved.get("format") if isinstance(saved, dict) else None
        if version is None:
            damaged[number] = "it has no `format`, so it is not an event"
        elif version != FORMAT:
            raise ArgumentError(
                f"line {number} of {path} has format {version!r}, but this version of fuser "
                f"reads format {FORMAT}. Use the version that wrote it."
            )
        else:
            try:
                events.append(Event.model_validate_json(line))
            except ValidationError as error:
                damaged[number] = _problem(error)
    return Log(Report(events=events), damaged, cut_short)


def _is_unfinished(line: bytes) -> bool:
    """Whether it is JSON as far as it goes."""
    try:
        from_json(line.decode(errors="ignore"), allow_partial=True)
    except ValueError:
        return False
    return True
