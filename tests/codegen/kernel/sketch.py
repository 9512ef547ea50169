"""Writes kernels by hand over real tensors, and runs them on a back end."""

import torch

from codegen.kernel.builder import BodyBuilder
from codegen.kernel.ir import Instr, Kernel, Loop, Reduction, Store, Type
from codegen.target import Arguments, Description
from concretize.symbolic.expr import constant, evaluate

ABOUT = Description("sketch", ())


class Sketch:
    """Axes are letters, as in `einsum`. Each loop is its letters, or those and its parent's number;
    by default a loop lies in the one before it."""

    def __init__(self, *loops, **extents):
        loops = [(loop, n - 1) if isinstance(loop, str) else loop for n, loop in enumerate(loops)]
        self.letters = "".join(letters for letters, _ in loops)
        self.loops = [
            Loop(self.axes(letters), None if parent < 0 else parent) for letters, parent in loops
        ]
        self.sizes = [extents[letter] for letter in self.letters]
        self.builder, self.tensors, self.stores = BodyBuilder(), [], []

    def axes(self, letters):
        return tuple(map(self.letters.index, letters))

    def type(self, value):
        return self.builder.body[value].type

    def axis(self, letter):
        return self.builder.axis(self.letters.index(letter))

    def _size(self, number):
        if number == 1:
            return self.builder.const(1)
        self.sizes.append(number)
        return self.builder.size(len(self.sizes) - 1)

    def affine(self, *pairs):
        terms = [part for term, factor in pairs for part in (term, self._size(factor))]
        return self.builder.add("affine", Type.INDEX, self.builder.const(0), *terms)

    def _place(self, tensor, indices):
        """Each index is a letter or a value."""
        terms = [self.axis(index) if isinstance(index, str) else index for index in indices]
        self.tensors.append(tensor)
        return len(self.tensors) - 1, self.affine(*zip(terms, tensor.stride(), strict=True))

    def load(self, tensor, indices):
        pointer, address = self._place(tensor, indices)
        return self.builder.add("load", Type.of(tensor.dtype).computed, address, attr=pointer)

    def store(self, tensor, indices, value, over=None):
        pointer, address = self._place(tensor, indices)
        how = Store(pointer, tuple(sorted(self.axes(over or indices))))
        self.stores.append(Instr("store", self.type(value), (address, value), how))
        return tensor

    def result(self, letters, value):
        """A new tensor that `value` is stored in."""
        shape = [self.sizes[axis] for axis in self.axes(letters)]
        return self.store(torch.zeros(shape, dtype=self.type(value).dtype), letters, value)

    def op(self, name, *operands):
        """A float is a constant of the first value's type."""
        type = self.type(next(x for x in operands[name == "where" :] if isinstance(x, int)))
        values = [self.builder.const(x, type) if isinstance(x, float) else x for x in operands]
        return self.builder.add(name, Type.BOOL if name in ("lt", "le") else type, *values)

    def cast(self, value, type):
        return self.builder.add("cast", type, value)

    def reduce(self, kind, value, letters):
        reduction = Reduction(kind, self.axes(letters))
        return self.builder.add("reduce", self.type(value), value, attr=reduction)

    def bound(self, letter, value):
        number = [loop.axes for loop in self.loops].index(self.axes(letter))
        self.loops[number] = self.loops[number]._replace(bound=value)

    @property
    def kernel(self):
        pointers = tuple(Type.of(tensor.dtype) for tensor in self.tensors)
        body = (*self.builder.body, *self.stores)
        return Kernel(tuple(self.loops), pointers, len(self.sizes), (), body)

    @property
    def arguments(self):
        return Arguments(tuple(tensor.data_ptr() for tensor in self.tensors), tuple(self.sizes), ())

    def compile(self, target):
        constants = Arguments(*(tuple(map(constant, part)) for part in self.arguments))
        facts = [fact.expression for fact in target.facts(self.kernel, constants)]
        return target.compile(self.kernel, tuple(map(int, evaluate(facts, ()))), ABOUT)

    def run(self, target, compiled=None):
        """Gives the number of the check that failed, if any."""
        compiled = compiled or self.compile(target)
        stream = [] if target.name == "cpu" else [None]
        launch = target.load(self.kernel, compiled)
        return launch(*stream, *self.arguments.pointers, *self.arguments.sizes)
