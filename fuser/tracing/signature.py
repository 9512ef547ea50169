"""A trace's demands in words, and what a later call has in their place. A hit needs none of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.tracing.ambient import settings
from fuser.tracing.entry import NAMESPACE, define
from fuser.tracing.state import Followed, Link, State, describe

Signature = dict[str, str]
"""What a trace demands of each argument, each thing that it read and each setting."""


def labels(state: State) -> dict[Link, str]:
    """A name of its own for each link that demands something."""
    seen: Counter[str] = Counter()
    found = {}
    for link in state.links:
        if link.check and link.fact:
            seen[link.name] += 1
            found[link] = link.name + (f" ({seen[link.name]})" if seen[link.name] > 1 else "")
    return found


def _with_gradient(fact: str, item: object) -> str:
    wanted = isinstance(item, torch.Tensor) and item.requires_grad and torch.is_grad_enabled()
    return fact + ", requiring grad" * wanted


def signature_of(state: State) -> Signature:
    facts = {
        label: _with_gradient(link.fact, link.value) if link.kind == "tensor" else link.fact
        for link, label in labels(state).items()
    }
    return facts | {name: str(value) for name, (_, value) in settings().items()}


def _follower(state: State) -> Callable[..., Followed]:
    """Unlike an entry, it goes on past a link that fails, with the links that do not need it."""
    numbers = {link: number for number, link in enumerate(state.links)}
    lines = [f"def follow({', '.join(root.variable for root in state.roots)}):", "    found = {}"]
    for link, number in numbers.items():
        reached = f"found.get({numbers[link.parent]}, FAILED)[1]" if link.parent else "True"
        names = f"item = {link.variable}" if link.code else "item"
        lines += [
            f"    if {reached}:",
            "        try:",
            f"            {names} = {link.probe or link.code or link.variable or '...'}",
            f"            found[{number}] = item, bool({link.check or True})",
            "        except (*UNLIKE, NameError): pass",
        ]
    namespace = {**NAMESPACE, **state.constants, "FAILED": (None, False)}
    return define("follow", [*lines, "    return found"], namespace)


def _follow(state: State, arguments: Sequence[object]) -> dict[Link, tuple[object, bool]]:
    """What each link gives in this call, and whether that passes. It stops at those that fail."""
    if state.follower is None:
        state.follower = _follower(state)
    return {state.links[number]: pair for number, pair in state.follower(*arguments).items()}


def fetch_again(state: State, arguments: Sequence[object]) -> dict[Link, Any]:
    return {link: item for link, (item, _) in _follow(state, arguments).items()}


def signature_now(state: State, given: State, arguments: Sequence[object]) -> Signature:
    """That of a call with the arguments in `given`, as far as it has what `state` read."""
    found, facts = _follow(state, arguments), signature_of(given)
    for link, label in labels(state).items():
        if link in found and not link.is_argument:
            item, passes = found[link]
            fact = link.fact if passes and link.kind != "tensor" else describe(item)
            if not passes and (fact == link.fact or item is ...):
                fact = "changed" if item is ... else f"another {fact}"
            facts[label] = _with_gradient(fact, item) if link.kind == "tensor" else fact
    return facts
