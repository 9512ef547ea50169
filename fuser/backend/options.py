"""What `mode=` and `options=` of `torch.compile` may hold."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from concretize.errors import ArgumentError

_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclass(frozen=True)
class Options:
    autotune: bool = False
    """Time several schedules of each GPU kernel, and keep the fastest."""
    recompute: bool = True
    """Let the backward pass compute cheap values again, rather than have them saved."""
    cache_traces: bool = True
    """Keep what AOTAutograd traced in its cache on disk, for the next process."""
    fuse_random: bool = False
    """Draw random numbers inside kernels. They are not eager's."""

    @staticmethod
    def parse(mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        if mode is not None and mode not in _MODES:
            raise _unknown("mode", mode, _MODES)
        known = [field.name for field in fields(Options)]
        for name, value in (options or {}).items():
            if name not in known:
                raise _unknown("option", name, known)
            if not isinstance(value, bool):
                raise ArgumentError(f"the option {name!r} must be True or False, not {value!r}.")
        return Options(**{**_MODES[mode or "default"], **(options or {})})


def _unknown(kind: str, name: object, known: Iterable[str]) -> ArgumentError:
    guesses = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
    return ArgumentError(f"fuser has no {kind} {name!r}. It has: {', '.join(known)}.{hint}")
