"""A list of events, and its triggers ranked by cost."""

from collections import Counter
from dataclasses import dataclass

from pydantic import Field

from fuser.diagnostics.events import Event, Level, Model, Place, counted, duration

_EXAMPLES = 3


@dataclass(frozen=True)
class Trigger:
    """The events of one function whose first change is about the same thing on the same line."""

    function: str
    level: Level
    subject: str
    source: Place | None
    events: list[Event]

    @property
    def seconds(self) -> float:
        return sum(event.seconds for event in self.events)

    @property
    def kernels_compiled(self) -> int:
        return sum(event.kernels_compiled for event in self.events)

    @property
    def examples(self) -> list[str]:
        seen = Counter(str(e.changes[0]) if e.changes else e.note for e in self.events)
        lines = [
            text + (f"   x{count}" if count > 1 else "")
            for text, count in seen.most_common(_EXAMPLES)
        ]
        return lines + [f"and {len(seen) - _EXAMPLES} more"] * (len(seen) > _EXAMPLES)

    @property
    def advice(self) -> list[str]:
        own = (e.changes[0].advice for e in self.events if e.changes)
        pieces = dict.fromkeys([*own, *(event.advice for event in self.events)])
        return [piece for piece in pieces if piece][:_EXAMPLES]


class Report(Model):
    events: list[Event] = Field(default_factory=list)
    """In the order in which they ended."""
    dropped: int = 0
    """How many older events no longer fit."""

    def triggers(self) -> list[Trigger]:
        """The costliest first. What runs in eager leads, since every later call pays for it."""
        found: dict[tuple[str, ...], Trigger] = {}
        for event in self.events:
            first = event.changes[0] if event.changes else None
            source = first.source if first else event.source
            is_noted = event.level.builds or source is not None
            subject = first.subject if first else event.note if is_noted else ""
            identity = (event.function, event.level, subject, repr(source))
            trigger = Trigger(event.function, event.level, subject, source, [])
            found.setdefault(identity, trigger).events.append(event)
        return sorted(found.values(), key=lambda t: (not t.level.skips_compiling, -t.seconds))

    @property
    def summary(self) -> str:
        if not self.events:
            return "Nothing was traced, concretized or compiled."
        seconds = sum(event.seconds for event in self.events)
        kernels = sum(event.kernels_compiled for event in self.events)
        dropped = f" {counted(self.dropped, 'older event')} did not fit." if self.dropped else ""
        eager = {event.function for event in self.events if event.level.skips_compiling}
        in_eager = f" Not compiled: {', '.join(sorted(eager))}." if eager else ""
        return (
            f"{counted(len(self.events), 'event')}: {duration(seconds)} in all, "
            f"{counted(kernels, 'kernel')} compiled.{in_eager}{dropped}"
        )

    def __str__(self) -> str:
        return "\n".join([*map(str, self.events), self.summary])
