"""The record of one miss. It holds text and numbers only, so it keeps nothing alive."""

import re
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from concretize.errors import Source

FORMAT: Final = 1
"""The version of a saved event. Adding a field that has a default does not change it."""

_LONGEST_CONDITION = 240
_LONGEST_VALUE = 80
_MAX_DECORATOR_LINES = 12
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

Seconds = Annotated[float, Field(ge=0, lt=1e11)]
Count = Annotated[int, Field(ge=0)]


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.01 else 1}f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Model(BaseModel):
    # A schema takes milliseconds to build, which only someone who is watching should pay.
    model_config = ConfigDict(defer_build=True)


class Level(StrEnum):
    """Where a call missed, outermost cache first; then what may go with a miss."""

    DYNAMO_TRACE = "Dynamo trace"
    RECOMPILE_LIMIT = "recompile limit"
    JIT_TRACE = "jit trace"
    PLAN = "plan"
    VARIANT = "kernel variant"
    DISK_HIT = "disk hit"
    EVICTION = "eviction"
    GRAPH_BREAK = "graph break"
    LEFT_TO_ATEN = "left to ATen"
    EAGER = "runs in eager"

    @property
    def builds(self) -> bool:
        return self in (Level.DYNAMO_TRACE, Level.JIT_TRACE, Level.PLAN, Level.VARIANT)

    @property
    def skips_compiling(self) -> bool:
        """Whether whole calls run without fuser, so that every later one pays."""
        return self in (Level.RECOMPILE_LIMIT, Level.EAGER)


class Place(Model):
    """A line of the user's program, with its text, so that a log needs no source files."""

    file: str
    line: int
    text: str = ""

    @staticmethod
    def of(source: Source) -> "Place":
        if source.text.startswith("@"):  # a function's first line, but `def` shows its arguments
            below = (source._replace(line=source.line + n) for n in range(1, _MAX_DECORATOR_LINES))
            source = next((line for line in below if line.text.startswith("def ")), source)
        file = source.file.encode(errors="backslashreplace").decode()  # JSON has no surrogates
        return Place(file=file, line=source.line, text=source.text)

    @property
    def short(self) -> str:
        return Source(self.file, self.line).place

    def __str__(self) -> str:
        return f"{self.short}  {self.text}".rstrip()


class NamedValue(Model):
    """An argument, or one of its sizes, in this call and in the closest earlier one."""

    name: str
    new: str
    old: str | None = None

    def __str__(self) -> str:
        return f"{self.name} = {self.new}" + (
            "" if self.old in (None, self.new) else f", was {self.old}"
        )


class Change(Model):
    """One difference from the closest earlier key, variant or trace."""

    subject: str
    """What differs: "start of axis 1"."""
    old: str
    new: str
    source: Place
    values: list[NamedValue] = Field(default_factory=list)
    reuse: str = ""
    """This change's part of the event's condition."""
    advice: str = ""

    def __str__(self) -> str:
        others = [str(value) for value in self.values if value.name != self.subject.strip("`")]
        values = f"   ({'; '.join(others)})" if others else ""
        return f"{self.subject}: {self.old} -> {self.new}{values}"


class Reuse(Model):
    """All that a later call must satisfy. For a plan or a variant it is exact, and is Python."""

    clauses: list[str]
    where: dict[str, str] = Field(default_factory=dict)
    """Names for long expressions. Each uses only those before it."""

    @property
    def condition(self) -> str:
        return " and ".join(self.clauses) or "True"

    def __str__(self) -> str:
        return self.condition + "".join(f", where {k} = {v}" for k, v in self.where.items())


class Line(Model):
    text: str
    steps: list[Count] = Field(default_factory=list)
    """The positions in `Graphs.steps` of those that compute it."""


class Graphs(Model):
    """A graph before and after concretization."""

    before: list[str]
    after: list[Line]
    steps: list[str]
    """The kernels and library calls, in order."""

    def __str__(self) -> str:
        after = [
            f"{line.text}   # step {', '.join(str(step + 1) for step in line.steps)}"
            if line.steps
            else line.text
            for line in self.after
        ]
        steps = [f"{number}. {step}" for number, step in enumerate(self.steps, 1)]
        parts = {"before concretization": self.before, "after": after, "steps": steps}
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in parts.items())


class Cause(Model):
    changes: list[Change] = Field(default_factory=list)
    note: str = ""
    """What no change can say: "first call"."""
    source: Place | None = None
    """The line that the note is about."""
    reuse: Reuse | None = None
    advice: str = ""
    """What applies beyond any one change."""

    @property
    def all_advice(self) -> list[str]:
        pieces = [*(change.advice for change in self.changes), self.advice]
        return [piece for piece in dict.fromkeys(pieces) if piece]

    def lines(self, whole: bool = False) -> list[str]:
        """Long conditions are cut short, unless `whole`."""
        shown: Callable[[str], str] = str if whole else _clipped
        lines, previous = [self.note] if self.note else [], None
        if self.source:
            lines = [str(self.source), f"  {self.note}"]
        for change in self.changes:
            lines += [str(change.source)] if change.source != previous else []
            lines.append(f"  {change}")
            lines += [f"  reused while {shown(change.reuse)}"] if change.reuse else []
            previous = change.source
        parts = [change.reuse for change in self.changes if change.reuse]
        if self.reuse and self.reuse.clauses and [str(self.reuse)] != parts:
            lines.append(f"{'in all, ' if parts else ''}reused while {shown(str(self.reuse))}")
        return lines + [f"advice: {piece}" for piece in self.all_advice]


def _clipped(condition: str) -> str:
    if len(condition) <= _LONGEST_CONDITION:
        return condition
    cut = condition.rfind(" and ", 0, _LONGEST_CONDITION)
    return (
        f"{condition[: cut if cut > 0 else _LONGEST_CONDITION]} and ... (see the event's `reuse`)"
    )


class Event(Cause):
    format: Literal[1] = FORMAT
    level: Level
    function: str
    call_site: Place
    time: Seconds
    """When it began, in seconds since the epoch."""
    process: int
    thread: str
    seconds: Seconds = 0
    stages: dict[str, Seconds] = Field(default_factory=dict)
    kernels_compiled: Count = 0
    kernels_loaded: Count = 0
    """From the disk cache."""
    kernels_reused: Count = 0
    graphs: Graphs | None = None

    @property
    def headline(self) -> str:
        parts = [
            f"new {self.level} in {duration(self.seconds)}" if self.level.builds else self.level
        ]
        if self.level in (Level.PLAN, Level.VARIANT):
            parts.append(f"{counted(self.kernels_compiled, 'kernel')} compiled")
            parts += [f"{self.kernels_loaded} loaded from disk"] if self.kernels_loaded else []
            parts.append(f"{self.kernels_reused} reused")
        return f"{self.function} ({self.call_site.short}): {', '.join(parts)}"

    def __str__(self) -> str:
        return printable("\n  ".join([self.headline, *self.lines()]))
