"""What is left of a graph without the numbers that are traced. Graphs with equal skeletons share compiled code."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from moreau_compile.graph.graph import Graph
from moreau_compile.ops.expr import mentioned
from moreau_compile.rules import Rule
from moreau_compile.settings import Settings
from moreau_compile.training.optimizer import Optimizer


def model_skeleton(graph: Graph) -> Any:
    """The inputs, the nodes, the objective and the method."""
    method = graph.method.model_copy(update={"name": "", "alpha": graph.method.alpha == "auto"})
    declarations = [placed.declaration for placed in (*graph.placed.values(), *graph.terms.values())]
    return _bare([method, graph.given, declarations])


def objective_skeleton(graph: Graph) -> Any:
    """What says how large a loss is. The losses of two graphs compare only where this is the same."""
    terms = [term.declaration for term in graph.terms.values()]
    costs = [cost for node in graph.placed.values() if (cost := getattr(node.declaration.op, "running_cost", None))]
    names = [*mentioned(costs), *(name for term in terms for name in term.op.free_names() or ())]
    constants = {name: value for name, value in graph.method.constants.items() if name in names}
    weighted = [[getattr(term, key) for key in ("op", "coefficient", "reduction")] for term in terms]
    return _bare([weighted, costs, constants, getattr(graph.sections.get("data"), "standardize_target", False)])


def optimizer_skeleton(optimizer: Optimizer) -> Any:
    fixed = {key: value for key, value in optimizer.arguments.items() if key not in optimizer.numbers}
    return optimizer.name, optimizer.schedule.form, sorted(optimizer.numbers), fixed


def _bare(value: Any) -> Any:
    if isinstance(value, Settings):
        traced = value.traced if isinstance(value, Rule) else ()
        return type(value), {name: _bare(entry) for name, entry in value if name not in traced}
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return [(key, _bare(entry)) for key, entry in value.items()]
    return [_bare(entry) for entry in value] if isinstance(value, list | tuple) else value
