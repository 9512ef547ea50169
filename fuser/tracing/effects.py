"""What a function did to Python's state while it was traced.

All of it is taken back when the trace ends. Each call, the first included, then passes the checks
on the state as it was, runs the fusion, and makes the same writes with real tensors.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable

import numpy

from concretize.errors import Source, TraceError, located
from fuser.tracing.accesses import StoreEntry, contents
from fuser.tracing.observer import Observer
from fuser.tracing.state import Effect, Link, State, Via
from fuser.tracing.stores import Container, Store
from fuser.tracing.structure import holds_traced

_WARNED: dict[str | tuple[str, type[Warning], int], int] = {}


def warn(message: str, where: Source) -> None:
    warnings.warn_explicit(message, UserWarning, where.file, where.line, registry=_WARNED)


def unmade(name: str) -> str:
    """A note for an error, after which eager would have left some writes behind."""
    return f"jit made none of this call's assignments, such as that to `{name}`."


def find_effects(observer: Observer) -> list[Effect]:
    return [effect for store in observer.accesses.stores.values() for effect in store.effects()]


def take_back(observer: Observer) -> None:
    for store in observer.accesses.stores.values():
        store.undo()
    for cache in observer.natives.spoiled:
        cache.cache_clear()


def note_unrepeatable(observer: Observer) -> None:
    """Finds the writes that cannot be taken back."""
    accesses = observer.accesses
    for link, before in accesses.buffers.items():
        if contents(link.value) != before:
            accesses.cannot_repeat(f"writes to `{link.name}`")
    for variable in observer.natives.changed_variables():
        accesses.cannot_repeat(f"sets the context variable `{variable.name}`")


def check_borrowed(observer: Observer, written: list[object], where: Source) -> None:
    """`written` has the array behind each tensor that was made by `from_numpy` and then written."""
    for link in observer.accesses.buffers:
        if any(numpy.may_share_memory(link.value, array) for array in written):
            message = (
                f"jit cannot trace a write to `{link.name}` through a tensor that shares its "
                "memory. Make that tensor outside the function."
            )
            raise TraceError(located(message, where))


def counters(observer: Observer) -> list[StoreEntry]:
    stores = observer.accesses.stores.values()
    return [StoreEntry(store, key) for store in stores for key in store.counters()]


def check_backward(observer: Observer, forward: list[Effect], where: Source) -> None:
    """The backward pass is traced with the forward one, and runs no Python later."""
    known = {(e.holder, e.name, *map(_identity, e.operands)) for e in forward}
    for effect in find_effects(observer):
        if (effect.holder, effect.name, *map(_identity, effect.operands)) in known:
            continue
        if holds_traced(effect.operands, observer.state):
            message = (
                f"jit cannot trace a backward pass that assigns to `{effect.name}`, since it "
                "does not run its Python. Register the hook outside the function."
            )
            raise TraceError(located(message, where))
        warn(f"the backward pass of a jit function does not change `{effect.name}`.", where)


def _identity(operand: object) -> object:
    if isinstance(operand, list | tuple):
        return tuple(map(_identity, operand))
    return id(operand)


def account_for_imports(observer: Observer) -> None:
    """An import, which is not watched, binds the names that were found missing before it. One
    that failed may succeed once its module is loaded."""
    state = observer.state
    for name in sorted(observer.imports - sys.modules.keys()):
        check = f"{name!r} not in {state.constant(sys.modules)}"
        state.demand(None, check, f"sys.modules[{name!r}]", "absent")
    for store in observer.accesses.stores.values():
        scope = store.target
        if scope is sys.modules or (type(scope) is dict and "__spec__" in scope):
            for key, link in store.read.items():
                if not link.code and type(store.peek(key)) is type(sys):
                    link.check = ""


def _may_meet(written: Store, other: Store) -> bool:
    """Whether it would matter if they were one object."""
    for store in (written, other):
        if isinstance(store, Container) and store.is_taken_whole:
            return True
    return any(
        key in other.read or key in other.asked or key in other.written for key in written.written
    )


def demand_distinct(observer: Observer, changed_arguments: list[Link], where: Source) -> None:
    """Two links to one object are checked to stay so. This checks the reverse, where it matters:
    for objects that were compared, and where a write to one would show in the other."""
    state, accesses = observer.state, observer.accesses
    by_type: dict[type, list[Store]] = defaultdict(list)
    for store in accesses.stores.values():
        by_type[type(store.target)].append(store)
    rivals: dict[Link, None] = {}
    for stores in by_type.values():
        for store in (store for store in stores if store.is_changed):
            rivals |= {other.link: None for other in stores if _may_meet(store, other)}
    kinds = {type(link.value) for link in (*rivals, *changed_arguments)}
    given = [link for link in state.links if link.kind == "container" and type(link.value) in kinds]
    for link in changed_arguments:
        rivals |= {store.link: None for store in by_type[type(link.value)]}
    written = {id(store.target) for store in accesses.stores.values() if store.is_changed}
    written |= {id(link.value) for link in changed_arguments}
    first = {id(link.value): link for link in rivals}
    for link in given:
        other = first.setdefault(id(link.value), link)
        if other is link:
            rivals[link] = None
        elif id(link.value) in written:
            message = (
                f"jit cannot trace a function that changes `{other.name}` when it is also given "
                f"as `{link.name}`. Pass a copy."
            )
            raise TraceError(located(message, where))
        else:
            state.demand(link, f"{link.variable} is {other.variable}", link.name, other.name)
    _demand_distinct(state, rivals)
    _demand_distinct(state, accesses.identified)


def _demand_distinct(state: State, links: Iterable[Link]) -> None:
    by_type: dict[type, list[Link]] = defaultdict(list)
    for link in links:
        by_type[type(link.value)].append(link)
    for group in by_type.values():
        if len(group) > 1 and any(link.variable not in state.constants for link in group):
            ids = ", ".join(f"id({link.variable})" for link in group)
            names = ", ".join(link.name for link in group[:3]) + ", ..." * (len(group) > 3)
            check = f"len({{{ids}}}) == {len(group)}"
            state.demand(None, check, names, "distinct", via=Via.ITSELF).compares = group
            state.distinct.append(group)
