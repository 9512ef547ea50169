"""Which way a call's products are multiplied."""

from codegen.cpu.products.attention import Attend
from codegen.cpu.products.blocks import Rows
from codegen.cpu.products.inner import Inner
from codegen.cpu.products.outer import Outer
from codegen.cpu.products.paired import Paired, can_pair
from codegen.cpu.products.schedule import Multiply
from codegen.cpu.products.tiles import Machine
from codegen.kernel.analysis import Analysis
from codegen.kernel.attention import Attention
from codegen.kernel.ir import Axes
from codegen.kernel.products import Products
from codegen.target import Arguments, Fact
from concretize.symbolic.expr import FALSE, Expr, product, where

_FEW_ROWS, _SOME_ROWS = 8, 64
_SHORT_DEPTH = 128
"""Below this, summing the lanes of an inner tile takes as long as filling them."""
_LONG_DEPTH = 512
_FEW_COLUMNS = 24
_FEW_QUERIES = 16

Tiled = Products | Attention


def tiled(analysis: Analysis) -> Tiled | None:
    return Attention.of(analysis) if analysis.nested else Products.of(analysis)


def general_variant(kernel: Tiled) -> tuple[int, ...]:
    return (0,) if isinstance(kernel, Attention) else (Rows.MANY.value, 0)


def _lies_along_depth(products: Products) -> bool:
    return all(products.lies_along_depth(dot.right, products.columns) for dot in products.dots)


def _rows_fact(products: Products, rows: Expr, depth: Expr) -> Expr:
    if _lies_along_depth(products):
        some = (rows <= _SOME_ROWS) & (depth >= _SHORT_DEPTH)
    else:  # with little depth, packing would never be repaid
        some = (rows <= _SOME_ROWS) | (depth <= _SHORT_DEPTH // 4)
    return where(rows <= _FEW_ROWS, Rows.FEW.value, where(some, Rows.SOME.value, Rows.MANY.value))


def product_facts(products: Tiled, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
    def extent(axes: Axes) -> Expr:
        return product(arguments.sizes[axis] for axis in axes)

    if isinstance(products, Attention):
        return (Fact("few queries", extent(products.mix.rows) <= _FEW_QUERIES),)
    rows, columns, depth = map(extent, (products.rows, products.columns, products.depth))
    tall = rows >= where(depth >= _LONG_DEPTH, 2 * columns, 2 * _FEW_COLUMNS)
    narrow = (columns < _FEW_COLUMNS) & tall if products.rows else FALSE
    swapped = _rows_fact(products.transposed(), columns, depth)
    bucket = where(narrow, swapped, _rows_fact(products, rows, depth))
    return Fact("row count bucket", bucket), Fact("few columns", narrow)


def product_schedule(
    products: Tiled, variant: tuple[int, ...], machine: Machine
) -> Multiply | Attend:
    """Each is right for every call. With few columns, those take the place of the rows."""
    if isinstance(products, Attention):
        return Attend(products, machine, Rows.FEW if variant[0] else Rows.MANY)
    rows, narrow = Rows(variant[0]), variant[1]
    products = products.transposed() if narrow else products
    if machine.has_pairs and can_pair(products):
        return Multiply(Paired(products, machine, min(rows, Rows.SOME)))
    form = Inner if rows is not Rows.MANY and _lies_along_depth(products) else Outer
    return Multiply(form(products, machine, rows))
