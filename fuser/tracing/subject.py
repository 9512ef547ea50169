"""The function that `jit` was given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from concretize.errors import Source
from fuser.service.service import SERVICE


@dataclass(frozen=True)
class Subject:
    """The function that is traced."""

    function: Callable[..., Any]
    name: str
    source: Source
    parameters: tuple[str, ...]
    call: Callable[..., Any]
    """Calls it, given one argument for each parameter, in order."""

    def call_eagerly(self, *arguments: Any) -> Any:
        SERVICE.count_fallbacks(1)
        return self.call(*arguments)
