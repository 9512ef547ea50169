"""Generated Python functions, kept with what is needed to make them again."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fuser.torch_private import schemas

_CALLEE = "call_"


@dataclass(frozen=True)
class Snippet:
    source: str
    """It defines `run`."""
    constants: Mapping[str, Any]
    label: str

    def define(self, **more: Any) -> Callable[..., object]:
        namespace = {
            name: schemas.fastest(value) if name.startswith(_CALLEE) else value
            for name, value in self.constants.items()
        } | more
        exec(compile(self.source, f"<fuser: {self.label}>", "exec"), namespace)
        function: Callable[..., Any] = namespace["run"]
        return function


class ArgumentPrinter:
    """Writes FX arguments as Python. What has no literal becomes a constant."""

    def __init__(self, name_of: Callable[[Node], str]) -> None:
        self._name_of = name_of
        self.constants: dict[str, Any] = {}

    def constant(self, value: Any, stem: str = "constant") -> str:
        name = f"{stem}_{len(self.constants)}"
        self.constants[name] = value
        return name

    def argument(self, value: object) -> str:
        if isinstance(value, Node):
            return self._name_of(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.argument, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(self.argument(item) + ', ' for item in value).rstrip()})"
        if isinstance(value, dict):
            pairs = (f"{self.argument(key)}: {self.argument(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, slice):
            return f"slice{self.argument((value.start, value.stop, value.step))}"
        finite = type(value) is float and math.isfinite(value)
        plain = finite or value is None or type(value) in (bool, int, str)
        return repr(value) if plain else self.constant(value)

    def call(self, target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        function = self.constant(
            target, _CALLEE + re.sub(r"\W", "_", getattr(target, "__name__", ""))
        )
        texts = [self.argument(value) for value in args]
        if kwargs:  # some of ATen's names, such as `from`, are Python's keywords
            texts.append(f"**{self.argument(dict(kwargs))}")
        return f"{function}({', '.join(texts)})"
