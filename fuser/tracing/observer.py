"""Turns each instruction that a traced function runs into the reads and writes that it makes."""

import builtins
import operator
import sys
import types
from collections.abc import Callable
from itertools import groupby
from types import FrameType
from typing import Any

import torch

from fuser.tracing.accesses import Accesses, StoreEntry
from fuser.tracing.ambient import asks_if_compiling, settings
from fuser.tracing.bytecode import Step
from fuser.tracing.conversions import builtin_for
from fuser.tracing.frames import EMPTY, function_of, replace_slot, slots_of
from fuser.tracing.natives import Call, Natives, Sequel
from fuser.tracing.numbers import STANDS_FOR, SYMBOLIC
from fuser.tracing.roles import Role
from fuser.tracing.state import Link, State, Via
from fuser.tracing.tensor import Traced, mapped, refusal
from fuser.tracing.values import ABSENT, CONTAINERS, class_attribute, is_python, items_of
from fuser.tracing.varying import Varying
from fuser.tracing.watch import watched

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_DEFAULTS = [vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")]
_UPDATES = {
    **{"+=": operator.add, "-=": operator.sub, "*=": operator.mul, "/=": operator.truediv},
    **{"//=": operator.floordiv, "%=": operator.mod},
}
_STANDS_FOR: dict[Any, type] = {**STANDS_FOR, Traced: torch.Tensor}
_BUILTINS = {n for n, x in vars(builtins).items() if getattr(x, "__module__", None) == "builtins"}
"""Python's own, which are taken never to change. A program may add others."""
_METAS = (type, type(Traced))
_USER = Role.USER


def _has_numbers_only(arguments: object) -> bool:
    kinds: set[type] = set()
    mapped(lambda item: kinds.add(type(item)), arguments)
    return Traced not in kinds and not kinds.isdisjoint(STANDS_FOR)


def _is_called_from(frame: FrameType, caller: FrameType | None) -> bool:
    outer = frame.f_back
    while outer is not None and outer is not caller:
        outer = outer.f_back
    return outer is not None


def _yes() -> bool:
    return True


class Observer:
    """Has a method for each action in `bytecode.py`."""

    def __init__(self, state: State, varying: Varying | None = None) -> None:
        """Without `varying` the function runs eagerly, and is only watched."""
        self.state, self._varying = state, varying
        self.accesses = Accesses(state)
        self.natives = Natives(self.accesses)
        self.compares_twins = False
        """Whether `is` has met the two stand-ins of a tensor that was passed twice."""
        self.number_turned_down = False
        """Whether it failed in a call to C that was given a symbolic number and no tensor."""
        self.imports: set[str] = set()
        """The modules that it has tried to import."""
        self._told_apart: set[tuple[Link, Link]] = set()
        self._entered: set[int] = set()
        self._sequels: dict[int, Sequel] = {}
        """By frame, while it is in a call to C."""
        self._given_to_c: dict[int, object] = {}
        """By frame, the arguments of that call."""
        self._instead: dict[int, object] = {}
        """By frame, what replaces its instruction's result: a stand-in, or the `type` of one."""
        self._updating: dict[int, StoreEntry] = {}
        """By frame, while it works out the right side of a `+=`."""
        self._frame: Any = None
        self._is_user = False

    def run(self, function: Callable[..., object], *arguments: object) -> Any:
        self.natives.at_start = settings()
        try:
            return watched(self, function, *arguments)
        except (TypeError, RuntimeError):
            unfinished = (self._given_to_c.get(frame) for frame in self._sequels)
            self.number_turned_down = any(map(_has_numbers_only, unfinished))
            raise
        finally:
            self._frame = None
            self.state.filling.clear()
            self._sequels.clear()
            self._given_to_c.clear()

    def enter(self, frame: FrameType, role: Role) -> None:
        function, code, accesses = function_of(frame), frame.f_code, self.accesses
        self._sequels.pop(id(frame), None)
        if code.co_name.startswith("__") and code.co_argcount:  # which C looked up
            (first,) = slots_of(frame, range(1))
            is_cell = code.co_varnames[0] in code.co_cellvars
            first = first.cell_contents if is_cell else first
            if id(first) in self.state.objects or accesses.is_users(type(first)):
                accesses.inherited(type(first).__mro__, code.co_name)
        if id(function) not in self._entered and id(function) not in self.state.made:
            self._enter_function(function, role)

    def _enter_function(self, function: types.FunctionType, role: Role) -> None:
        state, code = self.state, function.__code__
        link = state.objects.get(id(function))
        is_jit = "_jit_function" in function.__globals__ and code.co_name == "wrapper"
        if link is None and role is not Role.USER and not is_jit:
            return
        if link is None or not link.check:
            link = state.root(function, function.__name__)
            check = f"{link.variable}.__code__ is {state.constant(code)}"
            state.demand(link, check, f"the code of {link.name}", "unchanged", via=Via.CODE)
        self._entered.add(id(function))
        if is_jit:
            self.accesses.load(function, "__wrapped__", is_user=False)
        for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
            if name != "__class__":
                fetch = f"{link.variable}.__closure__[{position}]"
                added = state.add(link, fetch, name, cell, Via.CELL)
                added.fact = ""
                added.check = added.check if added.kind == "routine" else ""
        for descriptor in _DEFAULTS:
            if descriptor.__get__(function):
                store, key = self.accesses.slot(link, descriptor)
                if by_name := self.accesses.container(store.get(key)):
                    by_name.get_all()

    def step(self, frame: FrameType, role: Role, step: Step) -> None:
        key, filling = id(frame), self.state.filling
        while filling and not _is_called_from(frame, filling[-1].caller):  # it returned or raised
            filling.pop()
        if key in self._sequels:
            sequel, _ = self._sequels.pop(key), self._given_to_c.pop(key, None)
            if step.result:
                sequel(*slots_of(frame, step.result))
        if key in self._instead and (new := self._instead.pop(key)) is not None and step.result:
            replace_slot(frame, step.result.start, new)
        if step.action:
            self._frame, self._is_user = frame, role is _USER
            _ACTIONS[step.action](self, step, *slots_of(frame, step.operands))

    def _then(self, sequel: Sequel | None) -> None:
        if sequel:
            self._sequels[id(self._frame)] = sequel

    def _loaded(self, step: Step, place: StoreEntry | None) -> None:
        if step.updates:
            self._updating.pop(id(self._frame), None)
            if place:
                self._updating[id(self._frame)] = place

    def _load_global(self, step: Step) -> None:
        if self._is_user:
            self.state.names.add(step.argument)
            scope = self.accesses.scope(self._frame.f_globals)
            if scope.get(step.argument, step.updates) is ABSENT and step.argument not in _BUILTINS:
                self.accesses.scope(self._frame.f_builtins).get(step.argument)
            self._loaded(step, StoreEntry(scope, step.argument))

    def _store_global(self, step: Step) -> None:
        if self._is_user:
            self.accesses.scope(self._frame.f_globals).set(step.argument)

    def _cell(self, cell: object) -> StoreEntry | None:
        link = self.state.objects.get(id(cell))
        return self.accesses.slot(link, _CELL_CONTENTS) if link else None

    def _load_cell(self, step: Step, cell: object) -> None:
        if place := self._cell(cell):
            place.store.get(place.key, step.updates)
        self._loaded(step, place)

    def _store_cell(self, step: Step, cell: object) -> None:
        if place := self._cell(cell):
            place.store.set(place.key)

    def _load_attribute(self, step: Step, item: object) -> None:
        name = step.argument
        if self._is_user:
            self.state.names.add(name)
        varying = self._varying if self._is_user else None
        varies = varying is not None and varying.includes(item, name, step.updates)
        place = self.accesses.load(item, name, self._is_user, step.updates or varies)
        if varying and varies and place:
            if (number := place.store.symbolic(place.key, varying.stand_in)) is not None:
                self._instead[id(self._frame)] = number
            place = None
        self._loaded(step, place)

    def _load_inherited(self, step: Step, start: Any, item: object) -> None:
        self.accesses.load_inherited(start, item, step.argument)

    def _store_attribute(self, step: Step, item: object) -> None:
        self.accesses.store(item, step.argument, self._is_user, removes=False)

    def _delete_attribute(self, step: Step, item: object) -> None:
        self.accesses.store(item, step.argument, self._is_user, removes=True)

    def _load_item(self, step: Step, item: object, key: object) -> None:
        store, kind = self.accesses.container(item), type(item)
        if store and step.updates and not is_python(kind, "__getitem__"):
            place = self.accesses.load_item(store, key, not is_python(kind, "__setitem__"))
            self._loaded(step, place)
        else:
            self._loaded(step, None)
            self.natives.operator(item, "__getitem__", [key])

    def _store_item(self, step: Step, stored: object, item: object, key: object) -> None:
        self.natives.operator(item, "__setitem__", [key, stored])

    def _delete_item(self, step: Step, item: object, key: object) -> None:
        self.natives.operator(item, "__delitem__", [key])

    def _store_slice(
        self, step: Step, stored: object, item: object, start: object, stop: object
    ) -> None:
        self.natives.operator(item, "__setitem__", [slice(start, stop), stored])
        self.accesses.use(stored)

    def _contains(self, step: Step, key: object, item: Any) -> None:
        if type(key) in _METAS and type(item) in (tuple, list, set):
            self._check_types(key, *item)
        self.natives.operator(item, "__contains__", [key])

    def _identify(self, step: Step, left: object, right: object) -> None:
        self._check_types(left, right)
        a, b = self.state.link_of(left), self.state.link_of(right)
        if a is None or b is None or a is b:
            return
        if a.value is not b.value:
            if (a, b) not in self._told_apart:
                self._told_apart.add((a, b))
                check, name = f"{a.variable} is not {b.variable}", f"{a.name} is {b.name}"
                self.state.demand(None, check, name, "False")
                self.state.distinct.append([a, b])
        elif all(link.is_argument and link.kind == "tensor" for link in (a, b)):
            self.compares_twins = True
        else:
            raise refusal(f"jit cannot trace `{a.name} is {b.name}` when both are one object")

    def _compare(self, step: Step, left: object, right: object) -> None:
        self._check_types(left, right)
        self.accesses.use(left, right)

    def _check_types(self, *items: object) -> None:
        """A stand-in's own class gets out where C asks for it, as in `map(*(type, items))`."""
        kinds = [item for item in items if type(item) in _METAS] if self._is_user else []
        for kind in kinds:
            if (real := _STANDS_FOR.get(kind)) and real in kinds and not self._in_torch():
                raise refusal("jit cannot trace a test of the exact type. Use `isinstance`")

    def _in_torch(self) -> bool:
        return str(self._frame.f_globals.get("__name__")).startswith("torch.")

    def _operate(self, step: Step, left: object, right: object) -> None:
        place = self._updating.pop(id(self._frame), None) if step.updates else None
        is_number = type(right) in (int, float) or issubclass(type(right), SYMBOLIC)
        if place and is_number and step.argument in _UPDATES:
            place.store.update(place.key, (_UPDATES[step.argument], right))
        elif place:
            place.store.get(place.key)
        if step.argument.endswith("=") and self.accesses.container(left):
            self.natives.operator(left, "__iadd__" if step.argument == "+=" else "__ior__", [right])
        else:
            self.accesses.use(left, right)

    def _test(self, step: Step, item: object) -> None:
        if type(item) is not bool:
            self.natives.test(item)

    def _iterate(self, step: Step, item: object) -> None:
        self.natives.iterate(item)

    def _use(self, step: Step, *items: object) -> None:
        self.accesses.use(*items)

    def _match_class(self, step: Step, item: object, kind: Any, names: Any) -> None:
        by_position = class_attribute(kind, "__match_args__") if step.argument else ()
        for name in (*(() if by_position is ABSENT else by_position[: step.argument]), *names):
            self.accesses.load(item, name, self._is_user)

    def _give_back(self, step: Step, item: object) -> None:
        if issubclass(type(item), (*CONTAINERS, tuple)) and id(self._frame.f_back) in self._sequels:
            self.accesses.use(item)

    def _make_function(self, step: Step) -> None:
        self._then(lambda made: self.state.made.__setitem__(id(made), made))

    def _import_module(self, step: Step) -> None:
        def imported(module: object) -> None:
            self.state.root(sys.modules, "sys.modules")
            name, modules = getattr(module, "__name__", None), self.accesses.container(sys.modules)
            if modules and sys.modules.get(name or "") is module:
                modules.get(name)

        if self._is_user:
            self.imports.add(step.argument)
            self._then(imported)

    def _call(self, step: Step, *slots: Any) -> None:
        callee, *given = [item for item in slots if item is not EMPTY]
        names = given.pop() if step.argument is None else step.argument
        if self._varying and self._is_user and not given and asks_if_compiling(callee):
            self._replace(step, slots, callee, _yes)  # torch's own flag is one for all threads
            return
        count = len(given) - len(names)
        self._called(step, callee, given[:count], dict(zip(names, given[count:])))
        if self._is_user and not names and (stand_in := builtin_for(callee, given)):
            self._replace(step, slots, callee, stand_in)
        if (callee is map or callee is groupby) and self._wants_real_types():
            self._replace(step, slots, type, self._type_of)  # C will call it out of sight

    def _replace(self, step: Step, slots: tuple[Any, ...], old: object, new: object) -> None:
        for position, item in zip(step.operands, slots):
            if item is old:
                replace_slot(self._frame, position, new)

    def _call_unpacked(self, step: Step, *slots: object) -> None:
        callee, given, *rest = [item for item in slots if item is not EMPTY]
        self.natives.iterate(given)
        arguments = items_of(given) if isinstance(given, list | tuple) else []
        self._called(step, callee, arguments, dict(*rest))

    def _called(
        self, step: Step, callee: object, given: list[object], named: dict[str, object]
    ) -> None:
        if callee is globals and self._is_user:
            self.accesses.scope(self._frame.f_globals)
        asks_type = callee is type and len(given) == 1 and type(given[0]) in _STANDS_FOR
        if asks_type and self._wants_real_types():
            self._instead[id(self._frame)] = self._type_of(given[0])
        call = Call(given, named, self._is_user, step.looped, self._frame)
        if sequel := self.natives.call(callee, call):
            self._sequels[id(self._frame)] = sequel
            self._given_to_c[id(self._frame)] = given, named

    def _wants_real_types(self) -> bool:
        return self._is_user and not self._in_torch()

    def _type_of(self, item: object) -> type:
        """`type`, as eager would answer it."""
        if type(item) not in _STANDS_FOR:
            return type(item)
        state, real = self.state, _STANDS_FOR[type(item)]
        link = state.link_of(item)
        if link and link.kind == "tensor":  # which may be a parameter
            real = type(link.value)
            check = f"type({link.variable}) is {state.constant(real)}"
            state.demand(link, check, f"type({link.name})", real.__name__)
        return real


_ACTIONS = {name.removeprefix("_"): method for name, method in vars(Observer).items()}
