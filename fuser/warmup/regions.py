"""Reads a concretization's conditions, tuning facts and outputs as quantities."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from codegen.fuse.lower import Launch
from codegen.program import Program
from codegen.target import Arguments, Target
from concretize.concrete.ir import ConcreteGraph, Output
from concretize.concrete.layout import dense
from concretize.symbolic.conditions import Clause, Condition
from concretize.symbolic.poly import Poly
from concretize.symbolic.symbols import Symbols
from fuser.warmup.inputs import Geometry, Input
from fuser.warmup.quantities import Quantity, all_of, apply, fold

_RELATIONS = {">=": "ge", "==": "eq", "!=": "ne"}
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floor_divide"},
    **{ast.Mod: "remainder", ast.USub: "neg", ast.Not: "logical_not"},
    **{ast.And: "logical_and", ast.Or: "logical_or"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def _evaluate(expression: str, names: dict[str, Callable[[], Quantity]]) -> Quantity:
    """Of the Python that a `Fact` may hold."""
    root = ast.parse(expression, mode="eval").body
    known: dict[ast.AST, Quantity] = {}
    for node in reversed(list(ast.walk(root))):  # operands first
        match node:
            case ast.Constant(value):
                known[node] = Quantity(value)
            case ast.Name(name):
                known[node] = names[name]()
            case ast.UnaryOp(op, operand):
                known[node] = apply(_OPERATORS[type(op)], known[operand])
            case ast.BinOp(left, op, right):
                known[node] = apply(_OPERATORS[type(op)], known[left], known[right])
            case ast.BoolOp(op, values):
                known[node] = fold(_OPERATORS[type(op)], (known[x] for x in values), 0)
            case ast.IfExp(test, body, orelse):
                known[node] = apply("where", known[test], known[body], known[orelse])
            case ast.Compare(left, ops, rest):
                chain = zip(ops, [left, *rest], rest)
                known[node] = all_of(
                    apply(_OPERATORS[type(op)], known[a], known[b]) for op, a, b in chain
                )
    return known[root]


class Reader:
    """For any call that has the key which `symbols` came with."""

    def __init__(self, symbols: Symbols, inputs: Sequence[Input]) -> None:
        self._symbols = symbols
        self._inputs: Sequence[Any] = inputs
        self._known: dict[int, Quantity] = {}
        self._polys: dict[Poly, Quantity] = {}

    def _define(self, symbol: int) -> Quantity:
        op, args, attr = self._symbols.definitions[symbol]
        found: Quantity
        match op:
            case "size":
                found = self._inputs[attr[0]].sizes[attr[1]]
            case "stride":
                found = self._inputs[attr[0]].strides[attr[1]]
            case "scalar":
                found = self._inputs[attr]
                if isinstance(self._symbols.values[symbol], float):
                    found = apply("float", found)
            case "contiguous":
                found = self._inputs[attr].is_contiguous
            # Only tensors of fixed sizes can share memory.
            case "literal" | "item" | "deterministic" | "overlap":
                found = Quantity(self._symbols.values[symbol])
            case "alias":
                found = self._of_known(args[0])
            case _:
                found = apply(op, *map(self._of_known, args))
        return found

    def _of_known(self, poly: Poly) -> Quantity:
        if poly not in self._polys:
            terms = (
                fold("mul", [Quantity(k)] * (k != 1) + [self._known[s] for s in monomial], 1)
                for monomial, k in poly.terms
            )
            self._polys[poly] = fold("add", terms, 0)
        return self._polys[poly]

    def poly(self, poly: Poly) -> Quantity:
        pending, missing = list(poly.symbols()), set()
        while pending:
            symbol = pending.pop()
            if symbol not in self._known and symbol not in missing:
                missing.add(symbol)
                args = self._symbols.definitions[symbol].args
                pending += [s for arg in args for s in arg.symbols()]
        for symbol in sorted(missing):  # a definition uses only older symbols
            self._known[symbol] = self._define(symbol)
        return self._of_known(poly)

    def _clause(self, clause: Clause) -> Quantity:
        tests = (apply(_RELATIONS[test.relation], self.poly(test.poly), 0) for test in clause)
        return fold("logical_or", tests, False)

    def condition(self, condition: Condition) -> Quantity:
        return all_of(map(self._clause, condition))

    def _address(self, program: Program, launch: Launch, number: int) -> Quantity:
        storage, offset, element, _ = launch.bound.pointers[number]
        address, node = (
            apply("mul", self.poly(offset), element.dtype.itemsize),
            program.graph.nodes[storage],
        )
        if node.op != "input":
            return address
        given = self._inputs[node.attrs[0]]
        return apply("add", address, apply("mul", given.offset, given.dtype.itemsize))

    def facts(self, program: Program, launch: Launch, target: Target) -> list[Quantity]:
        bound = launch.bound
        columns: list[dict[str, Callable[[], Quantity]]] = [
            {
                f"p{n}": partial(self._address, program, launch, n)
                for n in range(len(bound.pointers))
            },
            {f"n{n}": partial(self.poly, size) for n, size in enumerate(bound.sizes)},
            {f"s{n}": partial(self.poly, scalar) for n, scalar in enumerate(bound.scalars)},
        ]
        names = {name: read for column in columns for name, read in column.items()}
        facts = target.facts(bound.kernel, Arguments(*map(tuple, columns)))
        return [_evaluate(fact.expression, names) for fact in facts]

    def output(self, graph: ConcreteGraph, output: Output) -> Input:
        node, root = graph.nodes[output.node], graph.nodes[output.root]
        if node.op == "scalar":
            number = self.poly(node.params[0])
            return apply("ne", number, 0) if node.dtype.itemsize == 1 else number
        base = self._inputs[root.attrs[0]] if root.op == "input" else None
        if output.view is None and isinstance(base, Geometry):
            return base
        shape, layout = output.view or (node.shape, dense(node.shape, node.order, graph.symbols))
        sizes, strides = (tuple(map(self.poly, part)) for part in (shape, layout.strides))
        offset = apply("add", self.poly(layout.offset), base.offset if base else 0)
        return Geometry(output.dtype or node.dtype, sizes, strides, offset)
