"""What the entry point needs from a schedule."""

from collections.abc import Sequence
from typing import Protocol

from codegen.cpu.frame import Frame
from codegen.cpu.llvm import Function, Register


class Schedule(Protocol):
    def units(self, f: Function, extents: Sequence[Register]) -> Register | None:
        """How many independent pieces there are, if the threads could split each one instead."""

    def room(self, f: Function, extents: Sequence[Register]) -> Register | int:
        """The bytes of scratch memory that each thread needs."""

    def write(self, frame: Frame) -> None: ...
