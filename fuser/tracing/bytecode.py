"""The instructions of a code object that can read or change an object, and where in the frame
their operands lie. This is all that `jit` knows of each release's bytecode."""

import dis
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

RELEASES = ((3, 11), (3, 12), (3, 13), (3, 14))

_BEFORE_3_12, _FROM_3_14 = sys.version_info < (3, 12), sys.version_info >= (3, 14)
_JUMPS = frozenset(dis.hasjrel)
_LEAVE = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)
_TESTS = [
    f"{jump}_IF_{truth}"
    for jump in ("POP_JUMP", "POP_JUMP_FORWARD", "POP_JUMP_BACKWARD")
    for truth in ("TRUE", "FALSE")
]
_ACTIONS: dict[tuple[str, int], Sequence[str]] = {
    ("load_global", 0): ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
    ("store_global", 0): ("STORE_GLOBAL", "DELETE_GLOBAL"),
    ("load_cell", 0): ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"),
    ("store_cell", 0): ("STORE_DEREF", "DELETE_DEREF"),
    ("load_attribute", 1): ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"),
    ("load_inherited", 2): ("LOAD_SUPER_ATTR",),
    ("store_attribute", 1): ("STORE_ATTR",),
    ("delete_attribute", 1): ("DELETE_ATTR",),
    ("load_item", 2): ("BINARY_SUBSCR",),
    ("store_item", 3): ("STORE_SUBSCR",),
    ("delete_item", 2): ("DELETE_SUBSCR",),
    ("store_slice", 4): ("STORE_SLICE",),
    ("contains", 2): ("CONTAINS_OP",),
    ("identify", 2): ("IS_OP",),
    ("operate", 2): ("BINARY_OP",),
    ("test", 1): (*_TESTS, "JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP", "UNARY_NOT", "TO_BOOL"),
    ("iterate", 1): (
        *("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "GET_LEN"),
        *("LIST_EXTEND", "DICT_UPDATE", "DICT_MERGE"),
    ),
    ("use", 1): (
        *("UNARY_NEGATIVE", "UNARY_INVERT", "SET_ADD", "SET_UPDATE", "YIELD_VALUE"),
        *("FORMAT_SIMPLE", "CONVERT_VALUE"),
    ),
    ("compare", 2): ("COMPARE_OP",),
    ("use", 2): ("MATCH_KEYS", "FORMAT_WITH_SPEC"),
    ("use", 3): ("BINARY_SLICE",),
    ("match_class", 3): ("MATCH_CLASS",),
    ("give_back", 1): ("RETURN_VALUE",),
    ("make_function", 0): ("MAKE_FUNCTION",),
    ("import_module", 0): ("IMPORT_NAME",),
}
"""By what the observer does about them, and how many operands it takes from the stack."""
_BY_NAME = {name: action for action, names in _ACTIONS.items() for name in names}
_GIVE_RESULTS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "MAKE_FUNCTION", "IMPORT_NAME", "LOAD_ATTR")


class Step(NamedTuple):
    action: str
    """Empty if the instruction matters only for `result`."""
    operands: range
    argument: Any
    """A name, an operator, or the keywords of a call. Those are None if they are on the stack."""
    result: range | None
    """Where the instruction before it left its result, if the observer may want that."""
    updates: bool
    """Whether it is the load or the operator of an assignment such as `a.count += 1`."""
    looped: bool
    """Whether a `for` takes its result at once, so that C sees nothing of the items."""


def _depths(code: CodeType, listing: list[dis.Instruction]) -> dict[int, int]:
    """The depth of the stack before each instruction that can run, by its index."""
    index_at = {instruction.offset: index for index, instruction in enumerate(listing)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0), *((index_at[h.target], h.depth + h.lasti + 1) for h in handlers)]
    depths: dict[int, int] = {}
    while waiting:
        index, depth = waiting.pop()
        if index in depths or index == len(listing):
            continue
        depths[index], current = depth, listing[index]
        opcode, arg = current.opcode, current.arg
        if opcode in _JUMPS and current.opname != "END_ASYNC_FOR":
            effect = dis.stack_effect(opcode, arg, jump=True)
            waiting.append((index_at[current.argval], depth + effect))
        if current.opname == "RETURN_GENERATOR":  # it resumes with the value that was sent
            waiting.append((index + 1, depth + 1))
        elif current.opname not in _LEAVE:
            waiting.append((index + 1, depth + dis.stack_effect(opcode, arg, jump=False)))
    return depths


def _action(code: CodeType, current: dis.Instruction, before: dis.Instruction) -> tuple[Any, ...]:
    """Its action, the number of its operands, and its argument."""
    name, arg = current.opname, current.arg or 0
    if name == ("PRECALL" if _BEFORE_3_12 else "CALL"):
        return (
            "call",
            arg + 2,
            code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else (),
        )
    if name == "CALL_KW":
        return "call", arg + 3, None
    if name == "CALL_FUNCTION_EX":
        return "call_unpacked", 4 if _FROM_3_14 else 3 + (arg & 1), None
    if name == "FORMAT_VALUE":
        return "use", 2 if arg & 4 else 1, None
    if name == "BINARY_OP":
        return "load_item" if current.argrepr == "[]" else "operate", 2, current.argrepr
    return *_BY_NAME.get(name, ("", 0)), current.argval


def _updates(listing: list[dis.Instruction]) -> set[Any]:
    """The places in the source of each `target += value`, and of its target."""
    places = set()
    plain = [instruction for instruction in listing if instruction.opname != "SWAP"]
    for operator, store in zip(plain, plain[1:]):
        in_place = operator.opname == "BINARY_OP" and operator.argrepr.endswith("=")
        if in_place and store.positions and store.positions.col_offset is not None:
            places |= {operator.positions, store.positions}
    return places


@lru_cache(4096)
def steps_of(code: CodeType) -> dict[int, Step]:
    """By the offset at which the interpreter reports each."""
    listing = list(dis.get_instructions(code))
    depths = _depths(code, listing)
    first_free = len({*code.co_varnames, *code.co_cellvars})
    base = first_free + len(code.co_freevars)
    starts, real = [], []
    for index, instruction in enumerate(listing):
        if index == 0 or listing[index - 1].opname != "EXTENDED_ARG":
            starts.append(index)
        if instruction.opname != "EXTENDED_ARG":
            real.append(instruction)
    updates, steps = _updates(real), {}
    for number, (index, current) in enumerate(zip(starts, real)):
        if index not in depths:
            continue
        before, top = real[number - 1], base + depths[index]
        action, count, argument = _action(code, current, before)
        operands = range(top - count, top)
        if action.endswith("_cell"):
            position = current.arg or 0
            action, operands = (
                action if position >= first_free else "",
                range(position, position + 1),
            )
        result = range(top - 1, top) if before.opname in _GIVE_RESULTS else None
        if action or result:
            following = number + (2 if current.opname == "PRECALL" else 1)
            looped = following < len(real) and real[following].opname == "GET_ITER"
            step = Step(action, operands, argument, result, current.positions in updates, looped)
            steps[listing[index].offset] = step
    return steps
