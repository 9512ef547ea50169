"""The function that `jit` was given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from concretize.errors import Source
from fuser.events.bus import emit
from fuser.events.notices import RanInEager


@dataclass(frozen=True)
class Subject:
    """The function that is traced."""

    function: Callable[..., Any]
    name: str
    source: Source
    parameters: tuple[str, ...]
    call: Callable[..., Any]
    """Calls it, given one argument for each parameter, in order."""
    fuses_random: bool

    def call_eagerly(self, reason: str, *arguments: object) -> object:
        emit(RanInEager(self.name, reason, self.source))
        return self.call(*arguments)
