"""The passes between concretization and code generation, in order."""

from concretize.concrete.ir import ConcreteGraph
from concretize.concrete.rewriter import remove_dead_code
from concretize.normalize.borrowing import borrow_views
from concretize.normalize.decompose import decompose
from concretize.normalize.delay import delay_products
from concretize.normalize.ordering import order_writes
from concretize.normalize.orders import reduce_into_order
from concretize.normalize.outputs import narrow_sliced_outputs, separate_outputs
from concretize.normalize.updates import place_updates
from concretize.normalize.verify import verify


def normalize(graph: ConcreteGraph) -> ConcreteGraph:
    graph = separate_outputs(*decompose(narrow_sliced_outputs(graph)))
    graph = place_updates(delay_products(remove_dead_code(graph)))
    return verify(order_writes(reduce_into_order(borrow_views(remove_dead_code(graph)))))
