"""Runs a function, and stops before each instruction that `bytecode.py` lists, on this thread.

The code itself is not changed, so a frame is seen however it was entered: from Python, or from C
as a property, an operator, a hook or a custom `backward` is.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ClassVar, Protocol, TypeVar

from concretize.errors import TraceError
from fuser.tracing.bytecode import RELEASES, Step, steps_of
from fuser.tracing.roles import Role, role_of_code

_UNWATCHED = (Role.OPAQUE, Role.SEALED)
T = TypeVar("T")


class Listener(Protocol):
    def enter(self, frame: FrameType, role: Role) -> None:
        """A frame starts, with its arguments in its first slots."""

    def step(self, frame: FrameType, role: Role, step: Step) -> None: ...


class _Watch:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._roles: dict[int, tuple[Role, CodeType]] = {}
        self._root: FrameType | None = None
        self._failure: BaseException | None = None

    def run(self, function: Callable[..., object], *arguments: object) -> Any:
        self._root = sys._getframe()
        self._start()
        try:
            result = function(*arguments)
        finally:
            self._stop()
            self._root = None
        if self._failure:  # which the function caught
            raise self._failure
        return result

    def _start(self) -> None:
        raise NotImplementedError

    def _stop(self) -> None:
        raise NotImplementedError

    def _role(self, frame: FrameType) -> Role:
        code = frame.f_code
        known = self._roles.get(id(code))
        if known is None:
            known = self._roles[id(code)] = role_of_code(code, frame.f_globals), code
        return known[0]

    def _watches(self, frame: FrameType, role: Role) -> bool:
        """A library is watched only while it works for the user's code."""
        if role in _UNWATCHED:
            return False
        for_user, caller = role is Role.USER, frame.f_back
        # Code that is in no module is opaque if its caller is.
        for_user &= "__name__" in frame.f_globals
        while caller is not None and caller is not self._root:
            outer = self._role(caller)
            if outer is Role.SEALED or (outer is Role.OPAQUE and not for_user):
                return False
            for_user, caller = for_user or Role.USER in (role, outer), caller.f_back
        return True

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except BaseException as error:
            self._failure = error
            raise


class _TraceFunction(_Watch):
    """For Python 3.11."""

    def _start(self) -> None:
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)

    def _stop(self) -> None:
        if sys.gettrace() == self._on_call or self._failure:
            sys.settrace(self._previous)
        else:
            self._failure = TraceError(
                "a debugger took over while jit was tracing, so jit could not see what the "
                "function read. Debug its `__wrapped__`."
            )

    def _on_call(self, frame: FrameType, event: str, unused: object) -> Any:
        role, caller = self._role(frame), frame.f_back
        if role in _UNWATCHED or not (
            (caller and caller.f_trace_opcodes) or self._watches(frame, role)
        ):
            return None
        step_at, listen = steps_of(frame.f_code).get, self._listener.step

        def on_event(frame: FrameType, event: str, unused: object) -> None:
            if (step := step_at(frame.f_lasti)) and event == "opcode":
                try:
                    listen(frame, role, step)
                except BaseException as error:
                    self._failure = error
                    raise

        resumes = frame.f_trace_opcodes  # a generator
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        if not resumes:
            self._tell(self._listener.enter, frame, role)
        return on_event


class _Monitor(_Watch):
    """From Python 3.12, whose events are set for the whole process. Debuggers keep working."""

    _api: ClassVar[Any] = getattr(sys, "monitoring", None)
    _lock: ClassVar[threading.RLock] = threading.RLock()
    _running: ClassVar[dict[int, "_Monitor"]] = {}
    """By thread."""
    _steps: ClassVar[dict[int, tuple[dict[int, Step], CodeType]]] = {}
    _tool: ClassVar[int | None] = None

    def _start(self) -> None:
        self._frames: dict[int, Role | None] = {}
        api, thread = self._api, threading.get_ident()
        with self._lock:
            if _Monitor._tool is None:
                tool = next((n for n in (4, 3, 5, 2) if api.get_tool(n) is None), None)
                if tool is None:
                    raise TraceError("jit needs a tool id of `sys.monitoring`, but all are taken.")
                api.use_tool_id(tool, "fuser")
                api.register_callback(tool, api.events.PY_START, _Monitor._on_start)
                api.register_callback(tool, api.events.INSTRUCTION, _Monitor._on_instruction)
                _Monitor._tool = tool
            self._outer = self._running.get(thread)
            self._running[thread] = self
            api.set_events(self._tool, api.events.PY_START)

    def _stop(self) -> None:
        with self._lock:
            del self._running[threading.get_ident()]
            if self._outer:
                self._running[threading.get_ident()] = self._outer
            if not self._running:
                self._api.set_events(self._tool, 0)
                for _, code in self._steps.values():
                    self._api.set_local_events(self._tool, code, 0)
                self._steps.clear()

    @classmethod
    def forget_other_threads(cls) -> None:
        """They do not exist in the child of a fork, where new threads may take their ids."""
        thread = threading.get_ident()
        cls._lock = threading.RLock()
        cls._running = {thread: cls._running[thread]} if thread in cls._running else {}
        if cls._tool is not None and not cls._running:
            cls._api.set_events(cls._tool, 0)

    @staticmethod
    def _on_start(code: CodeType, offset: int) -> object:
        self = _Monitor._running.get(threading.get_ident())
        if self is None:
            return None
        frame = sys._getframe(1)
        role = self._role(frame)
        if role in _UNWATCHED:
            return self._api.DISABLE
        watched = self._watches(frame, role)
        self._frames[id(frame)] = role if watched else None
        if watched:
            if id(code) not in self._steps:
                self._steps[id(code)] = steps_of(code), code
                self._api.set_local_events(self._tool, code, self._api.events.INSTRUCTION)
            self._tell(self._listener.enter, frame, role)
        return None

    @staticmethod
    def _on_instruction(code: CodeType, offset: int) -> object:
        self = _Monitor._running.get(threading.get_ident())
        if self is None:
            return None
        step = self._steps[id(code)][0].get(offset)
        if step is None:
            return self._api.DISABLE
        frame = sys._getframe(1)
        if role := self._frames.get(id(frame)):
            self._tell(self._listener.step, frame, role, step)
        return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Monitor.forget_other_threads)


def unwatched(function: Callable[..., T], *arguments: object) -> T:
    """For work that runs none of the user's code. On Python 3.11, a watch slows every frame."""
    hook = sys.gettrace()
    if type(getattr(hook, "__self__", None)) is not _TraceFunction:
        return function(*arguments)
    sys.settrace(None)
    try:
        return function(*arguments)
    finally:
        sys.settrace(hook)


def watched(listener: Listener, function: Callable[..., object], *arguments: object) -> Any:
    release = sys.version_info[:2]
    if sys.implementation.name != "cpython" or release not in RELEASES:
        known = ", ".join(f"{major}.{minor}" for major, minor in RELEASES)
        raise TraceError(f"jit can follow the bytecode of CPython {known}, and of no other Python.")
    return (_TraceFunction if release == (3, 11) else _Monitor)(listener).run(function, *arguments)
