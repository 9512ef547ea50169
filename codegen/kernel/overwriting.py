"""When a launch may be given the same memory to read and to write."""

from collections.abc import Container
from dataclasses import replace

from codegen.kernel.ir import Kernel


def may_overwrite(kernel: Kernel, stored: int, loaded: int, single_axes: Container[int]) -> bool:
    """Whether the pointers `stored` and `loaded` may be equal, once the store is marked `in_place`.

    The store must fill a dense buffer. It then writes each element at one point only, provided that
    its address moves along every axis but the `single_axes`, whose extent is 1. No other point may
    load that element.
    """
    if not kernel.is_flat or any(instr.op == "check" for instr in kernel.body):
        return False  # with an in-place store, a back end may run all the checks twice
    if kernel.pointers[stored].dtype.itemsize != kernel.pointers[loaded].dtype.itemsize:
        return False
    accesses = [instr for instr in kernel.body if instr.op in ("load", "store")]
    writes = [instr for instr in accesses if instr.pointer == stored]
    reads = [instr for instr in accesses if instr.pointer == loaded]
    if len(writes) != 1 or writes[0].op != "store" or len(writes[0].args) > 2:
        return False
    store, address = writes[0].store, writes[0].args[0]
    if store.accumulate or store.scattered or len(store.axes) < kernel.rank:
        return False
    if any(instr.op != "load" or instr.args[0] != address for instr in reads):
        return False
    affine = kernel.body[address]
    terms = [kernel.body[term] for term in affine.args[1::2]]
    if affine.op != "affine" or any(term.op != "axis" for term in terms):
        return False
    moving = {term.number for term in terms}
    return all(axis in moving or axis in single_axes for axis in store.axes)


def marked_in_place(kernel: Kernel, pointers: Container[int]) -> Kernel:
    """It computes the same, but its stores to these pointers wait for every load."""
    body = (
        instr._replace(attr=instr.store._replace(in_place=True))
        if instr.op == "store" and instr.pointer in pointers
        else instr
        for instr in kernel.body
    )
    return replace(kernel, body=tuple(body))
