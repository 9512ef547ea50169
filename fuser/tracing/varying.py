"""Chooses the numbers in attributes that stay symbolic, as those among the arguments do.

Most such numbers are settings, and a trace is simpler for knowing them. A cache's length is not.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from fuser.tracing.state import Link, State
from fuser.tracing.values import own_dict

Attribute = tuple[int, str]
"""The id of an object, and a name."""
_LARGEST = 2**62


def _is_passed(link: Link) -> bool:
    """Whether an argument leads to it, and no module."""
    while not issubclass(type(link.value), torch.nn.Module):
        if link.is_argument or link.parent is None:
            return link.is_argument
        link = link.parent
    return False


class Varying:
    def __init__(
        self, state: State, chosen: Collection[Attribute], stand_in: Callable[[Link], Any]
    ) -> None:
        """`chosen` are known to vary. `stand_in` gives the symbolic number for a link."""
        self._state, self._chosen, self.stand_in = state, chosen, stand_in
        self._known: dict[Attribute, bool] = {}
        self.fixed: dict[tuple[int, str], Attribute] = {}
        """The others that could have been symbolic, by the id of their dict and their name."""

    def includes(self, item: object, name: str, updates: bool) -> bool:
        """With `updates`, it is read for a `+=`, which needs no symbol."""
        link, attribute = self._state.objects.get(id(item)), (id(item), name)
        if link is None or link.kind != "object" or not type(item).__dictoffset__:
            return False
        if attribute not in self._known:
            entries = own_dict(item)
            number: Any = dict.get(entries, name)
            if type(number) not in (int, float) or abs(number) > _LARGEST:
                return False
            is_count = type(number) is int and not updates and _is_passed(link)
            beside_tensors = is_count and any(
                issubclass(type(other), torch.Tensor) for other in dict.values(entries)
            )
            self._known[attribute] = attribute in self._chosen or beside_tensors
            if not self._known[attribute]:
                self.fixed[id(entries), name] = attribute
        return self._known[attribute]
