"""The CPU as a target."""

from collections.abc import Sequence
from functools import cache, lru_cache

from codegen.cpu import native, openmp
from codegen.cpu.module import write_module
from codegen.cpu.products.choice import Tiled, general_variant, product_facts, tiled
from codegen.cpu.system import thread_functions
from codegen.kernel.analysis import Analysis
from codegen.kernel.apart import apart
from codegen.kernel.ir import Kernel
from codegen.kernel.products import as_sums
from codegen.target import (
    Arguments,
    CompiledKernel,
    Description,
    Fact,
    Loaded,
    Variant,
)
from concretize.symbolic.expr import Expr, constant, product, where

_SHORT_ROW, _MANY_ROWS, _VECTOR = 8, 256, 16
_SHORT_SCANNED_ROW, _FEW_SCANNED_COLUMNS = 12, 5
"""A scan along a vector takes several steps. Threads that share columns share cache lines."""
_ROWS_FOR_PARTS, _LONGEST_PART = 64, 16_384
"""Partial results of columns must be cleared and merged, and must stay in the cache."""


@lru_cache(maxsize=256)
def _analyzed(kernel: Kernel) -> tuple[Analysis, Tiled | None]:
    return Analysis(as_sums(kernel)), tiled(Analysis(kernel))


class CpuTarget:
    name = "cpu"

    def __init__(self, processor: native.Processor) -> None:
        self.processor = processor
        self.features = processor.features | openmp.features_of(thread_functions())

    @property
    def fingerprint(self) -> str:
        return f"{self.processor.fingerprint} threads={'openmp' in self.features}"

    def facts(self, kernel: Kernel, arguments: Arguments[Expr]) -> tuple[Fact, ...]:
        analysis, products = _analyzed(kernel)
        if products:
            return product_facts(products, arguments)
        kernel, row_axes = analysis.kernel, kernel.outer - (not kernel.inner)
        if not row_axes or analysis.scatters or not (kernel.is_flat or apart(kernel)):
            return ()
        rows = arguments.sizes[:row_axes]
        row = arguments.sizes[row_axes : kernel.outer + kernel.inner]
        if kernel.is_flat and analysis.reduces_columns:
            rows, row = row, rows[-1:]
        shortest = _SHORT_ROW
        if analysis.find("scan"):
            shortest = _FEW_SCANNED_COLUMNS if analysis.reduces_columns else _SHORT_SCANNED_ROW
        short, many = product(row) < shortest, product(rows) >= _MANY_ROWS
        short_axes = short & (rows[-1] >= _VECTOR) & many
        if not kernel.inner and len(rows) > 1:
            small_matrices = short & (rows[-1] * row[0] <= _VECTOR) & (rows[-2] >= _VECTOR) & many
            short_axes = where(short_axes, 1, where(small_matrices, 2, 0))
        across = Fact("many short rows", short_axes)
        if kernel.is_flat:
            return (across,)
        few, long = product(rows) < _ROWS_FOR_PARTS, product(row) > _LONGEST_PART
        return across, Fact("columns swept apart", short | few | long)

    def general(self, kernel: Kernel) -> Variant:
        if products := _analyzed(kernel)[1]:
            return general_variant(products)
        return (0,) * len(self.facts(kernel, Arguments((), (constant(1),) * kernel.sizes, ())))

    def compile(self, kernel: Kernel, variant: Variant, about: Description) -> CompiledKernel:
        source = write_module(kernel, variant, about, self.features)
        return CompiledKernel(about.name, source, native.translate(source, self.processor), self)

    def assembly(self, compiled: CompiledKernel) -> str:
        return native.assembly(compiled.source, self.processor)

    def load(self, kernel: Kernel, compiled: CompiledKernel) -> Loaded:
        return native.load(compiled.binary)

    def prologue(self, device_index: int | None) -> tuple[list[str], dict[str, object]]:
        return [], {}

    def launch(self, kernel: Kernel, loaded: str, arguments: Arguments[str]) -> str:
        return self.launch_many(kernel, loaded, [arguments], in_any_order=False)

    def launch_many(
        self, kernel: Kernel, loaded: str, launches: Sequence[Arguments[str]], in_any_order: bool
    ) -> str:
        names = [name for arguments in launches for part in arguments for name in part]
        return f"{loaded}({', '.join(names + ['True'] * in_any_order)})"


@cache
def host_target() -> CpuTarget:
    return CpuTarget(native.host_processor())
