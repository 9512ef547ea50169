"""Every tile size and threshold of the kernels that multiply tiles.

The tiles were chosen to compile without spills for NVIDIA and AMD. None has been timed.
"""

from collections.abc import Sequence

from codegen.kernel.analysis import Analysis, bit_set
from codegen.kernel.attention import Attention
from codegen.kernel.ir import Kernel, Type
from codegen.kernel.products import Products
from codegen.target import Arguments, Fact, Variant
from codegen.triton.alignment import operand_alignments
from codegen.triton.dots.attention import write_attention
from codegen.triton.dots.family import LEAST, DotChoice, DotFamily, ProductShape, points
from codegen.triton.dots.precision import Precision, half_precision
from codegen.triton.dots.products import write_products
from codegen.triton.dots.softmax import softmax_of
from codegen.triton.dots.tiles import Tiles, Tiling
from codegen.triton.schedule import Device
from concretize.symbolic.expr import FALSE, TRUE, Expr, constant, where

_HEAD_WIDTHS = (64, 128)


class ProductFamily(DotFamily):
    def __init__(self, products: Products, device: Device) -> None:
        analysis = products.analysis
        halves = {dot.position: half_precision(analysis.kernel, *dot) for dot in products.dots}
        super().__init__(products, halves, device)
        operands = self._loads([x for dot in products.dots for x in (dot.left, dot.right)])
        self._streams = list(filter(analysis.per_element, operands))
        self._lanes = [products.depth[-1], products.columns[-1], *products.rows[-1:]]
        # A value for each row is too little to be worth asking that the rows be a whole number
        # of vectors.
        across = bit_set(products.columns)
        rest = [p for p in analysis.find("load", "store") if analysis.axes[p] & across]
        self.alignments = operand_alignments(analysis, self._lanes, self._streams, rest)

    def _buckets(self, sizes: Sequence[Expr]) -> list[tuple[ProductShape, Expr]]:
        p, processors = self.products, self.device.processors
        batch, rows, columns, depth = (
            points(sizes, axes) for axes in (p.batch, p.rows, p.columns, p.depth)
        )
        few = rows <= LEAST if p.rows else TRUE
        idle = (batch * columns < 64 * processors) & (depth >= 2048)
        fills = batch * rows * columns >= 128 * 128 * processors
        return [
            (ProductShape.FEW_ROWS_SPLIT, few & idle),
            (ProductShape.FEW_ROWS, few),
            (ProductShape.FEW_COLUMNS, columns <= LEAST),
            (ProductShape.LARGE, (rows > 64) & (columns > 64) & fills),
        ]

    def schedule(self, variant: Variant) -> Tiling:
        choice = DotChoice(*variant)
        shape, precisions = ProductShape(choice.bucket), set(self.precisions(choice).values())
        has_vectors = self._moves_vectors(choice, self._streams, self._lanes)
        is_ieee = Precision.IEEE in precisions
        is_light = has_vectors and not is_ieee
        rows, columns, step, warps = {
            ProductShape.FEW_COLUMNS: (64, LEAST, 128, 4),
            ProductShape.MEDIUM: (64, 64, 64, 4),
            ProductShape.LARGE: (128, 128, 64, 8) if is_light else (64, 64, 64, 4),
        }.get(shape, (LEAST, 64, 128, 4))
        if any(precision.type is Type.FLOAT32 for precision in precisions):
            step //= 2
        if not is_light:
            step //= 2
        if is_ieee and not has_vectors:  # each thread then holds its operands for a whole step
            step, warps = LEAST, 4 if min(rows, columns) == LEAST else 8
        if len(self.products.dots) > 1:
            columns = max(LEAST, columns // 2)
        stages = 3 if self.device.backend == "cuda" else 2
        is_split = shape is ProductShape.FEW_ROWS_SPLIT
        return Tiling("product", rows, columns, step, warps, stages, is_split)

    def _write(self, tiles: Tiles) -> None:
        write_products(tiles)


class AttentionFamily(DotFamily):
    def __init__(self, attention: Attention, device: Device) -> None:
        analysis, (scores,), (mix,) = attention.analysis, attention.scores.dots, attention.mix.dots
        self._attention, self._softmax = attention, softmax_of(attention)
        # A softmax's powers lie between 0 and 1, and are rounded as the library rounds them.
        mixed = [mix.right] if self._softmax else [mix.left, mix.right]
        halves = {
            scores.position: half_precision(analysis.kernel, *scores),
            mix.position: half_precision(analysis.kernel, mix.position, *mixed),
        }
        super().__init__(attention.mix, halves, device)
        depth, columns, keys = attention.scores.depth, attention.mix.columns, attention.mix.depth
        self._lanes = [depth[-1], columns[-1], keys[-1]]
        # The number of keys is rarely a whole number of vectors, so only a mask asks for that.
        accesses, widths = analysis.find("load", "store"), bit_set((*depth, *columns))
        self._streams = [p for p in accesses if analysis.axes[p] & widths]
        masks = list(filter(analysis.per_element, accesses))
        self.alignments = operand_alignments(analysis, self._lanes, self._streams, masks)

    def _buckets(self, sizes: Sequence[Expr]) -> list[tuple[ProductShape, Expr]]:
        p = self.products
        batch, rows, keys = (points(sizes, axes) for axes in (p.batch, p.rows, p.depth))
        few = rows <= LEAST if p.rows else TRUE
        idle = (batch < self.device.processors) & (keys >= 512) if self._softmax else FALSE
        return [(ProductShape.FEW_ROWS_SPLIT, few & idle), (ProductShape.FEW_ROWS, few)]

    def facts(self, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
        sides = self._attention.scores.depth, self.products.columns
        depth, columns = (points(arguments.sizes, axes) for axes in sides)
        width = constant(0)
        for limit in reversed(_HEAD_WIDTHS):
            width = where((depth <= limit) & (columns <= limit), limit, width)
        return (*super().facts(arguments), Fact("head width", width))

    @property
    def general(self) -> Variant:
        return (*super().general, 0)

    def schedule(self, variant: Variant) -> Tiling:
        choice = DotChoice(*variant)
        shape, precisions = ProductShape(choice.bucket), set(self.precisions(choice).values())
        loads = [p for p in self._streams if self.analysis.kernel.body[p].op == "load"]
        has_vectors = self._moves_vectors(choice, loads, self._lanes)
        width = choice.head_width or _HEAD_WIDTHS[-1]
        rows, depth = 64 if shape is ProductShape.MEDIUM else LEAST, choice.head_width or 64
        step, warps = 64, 4
        if any(precision.type is Type.FLOAT32 for precision in precisions):
            step //= 2
        if not has_vectors:
            step //= 2
        if width > 64 and (not has_vectors or step < 64):
            step = max(LEAST, step // 2)
        if Precision.IEEE in precisions:  # each thread holds its operands for a whole `tl.dot`
            rows, step, depth = min(rows, 32), LEAST, 32
        is_split, holds_depth = shape is ProductShape.FEW_ROWS_SPLIT, depth == choice.head_width
        return Tiling("attention", rows, width, step, warps, 2, is_split, depth, holds_depth)

    def _write(self, tiles: Tiles) -> None:
        write_attention(tiles, self._attention, self._softmax)


def dot_family(kernel: Kernel, device: Device) -> DotFamily | None:
    """None if the kernel has no `dot`, or must take its `dot`s as plain sums."""
    analysis = Analysis(kernel)
    attention = Attention.of(analysis)
    if attention and analysis.per_element(attention.scores.dots[0].position):
        return AttentionFamily(attention, device)
    products = Products.of(analysis)
    return ProductFamily(products, device) if products else None
