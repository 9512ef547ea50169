"""A subject of warm-up that is defined in a higher layer. Importing this imports no solver."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuser.warmup.routes import FrontEnd


class Warmable(ABC):
    @abstractmethod
    def front_end(self, args: Sequence[object], kwargs: Mapping[str, object]) -> "FrontEnd": ...
