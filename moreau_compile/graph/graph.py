"""The graph that users build, and that a spec is read into."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import networkx as nx
import numpy as np
import psutil

from moreau_compile.arrays import named_leaves
from moreau_compile.errors import Fault, SpecError, inside, suggest
from moreau_compile.graph.existing_run import is_existing_run
from moreau_compile.graph.logits import validate_logits
from moreau_compile.graph.method import Method
from moreau_compile.graph.node import Input, Node, Rules, Term
from moreau_compile.graph.ordering import fresh_name
from moreau_compile.graph.scan import Scan
from moreau_compile.graph.scope import Placed, Scope
from moreau_compile.ops.base import Op
from moreau_compile.ops.recurrence import Recurrence
from moreau_compile.rules import GBP, Rule
from moreau_compile.settings import Settings, read_name
from moreau_compile.structure import ValueType

RuleLike = Rule | str | Mapping[str, Any] | None
COPIES_OF_WEIGHTS = 3
"""Training holds the weights, their directions and at least one more copy for the optimizer."""


class Graph(Scope):
    """Inputs, nodes and an objective. Each call checks what it adds and returns its name.

    `states` and `weights` are the default rules. The other keywords are a spec's `name`, `dtype`, `constants`,
    `alpha` and `oracle`.
    """

    def __init__(self, *, states: RuleLike = None, weights: RuleLike = None, **settings: Any) -> None:
        self.method = Method(**{"rules": Rules(states=states, weights=weights)} | settings)
        super().__init__(self.method.rules, self.method.constants, self.method.dtype)
        self.allows_probabilities = is_existing_run.get()
        """Whether a cross-entropy may read a sigmoid or a softmax, as it may in the graph of an existing run."""
        self.terms: dict[str, Placed] = {}
        self.sections: dict[str, Settings] = {}
        """A spec's `data`, `optimizer` and `train`, where it has them."""
        self.locate: Callable[[Iterable[Fault]], list[Fault]] = list
        """Gives faults the places of their addresses, in a graph that was read from a spec."""

    def input(self, name: str, shape: Sequence[int] | int = (), dtype: Any = float, mask: str | None = None) -> str:
        """Declare an input. `shape` leaves out the batch axis."""
        declared = Input(shape=shape, dtype=dtype, mask=mask)
        if mask is not None:
            with inside("mask"):
                self.check_mask(mask, [declared.type])
        self.give(read_name(name), declared.type)
        return name

    def add(self, op: Op, *inputs: str, states: RuleLike = None, weights: RuleLike = None, **options: Any) -> str:
        """Add a node, which reads the one before it by default. Options: `name`, `tie`, `frozen`, `rate`, `mask`."""
        self.extend([Node(op, inputs=inputs or None, rules=Rules(states=states, weights=weights), **options)])
        return str(self.last)

    def objective(self, op: Op, *inputs: str, rule: RuleLike = None, **options: Any) -> str:
        """Add a term to the objective. Options: `target`, `coefficient`, `reduction`, `mask`, `name`."""
        return self.add_term(Term(op, inputs=inputs or None, rule=rule or GBP(), **options))

    def add_term(self, term: Term) -> str:
        name = term.name or fresh_name("objective", self.digraph)
        if name in self.digraph:
            raise SpecError(f"the name '{name}' is used twice", "rename one of them", "name")
        with inside(about="the objective"):
            if isinstance(term.op, Scan | Recurrence):
                raise SpecError(f"{term.op.label} is a loop", "make it a node, and let the objective read it", "op")
            placed = self.place(self.with_inputs(term.model_copy(update={"name": name}), self.last))
            if placed.has_weights:
                raise SpecError("it has weights", "move them into a node that the objective reads", "weights")
            if not placed.reads or len({"." in source for source in placed.reads}) > 1:
                raise SpecError("a term reads either nodes or weights", "name one kind in `from`", "from")
            if term.reduction and any(
                t.declaration.reduction not in (None, term.reduction) for t in self.terms.values()
            ):
                raise SpecError("the terms differ in their reduction", "give them all the same one", "reduction")
        self.terms[name] = placed
        self.link(placed, "objective")
        return name

    @property
    def reduction(self) -> str:
        return next(filter(None, (term.declaration.reduction for term in self.terms.values())), "mean")

    def type_of(self, name: str) -> ValueType:
        if "." not in name:
            return super().type_of(name)
        if name not in (weights := named_leaves(self.weight_shapes())):
            raise SpecError(f"no weight is named '{name}'", suggest(name, weights))
        return ValueType(weights[name].shape)

    def check(self, listed: Sequence[Node] = ()) -> None:
        """Refuse a graph that is unfinished, has a node that nothing reads, or cannot fit in memory."""
        if self.last is None or not self.terms:
            raise SpecError("the graph needs a node and an objective", "call graph.add, then graph.objective")
        with inside("nodes"):
            # Nodes without weights may follow the objective's input, to shape what `forward` returns.
            trained = {*self.terms}.union(*(nx.ancestors(self.digraph, term) for term in self.terms))
            after = {self.last, *nx.ancestors(self.digraph, self.last)} - trained
            only_shapes = not any(self.placed[name].has_weights for name in after & self.placed.keys())
            self.check_all_read([*self.terms, *[self.last] * only_shapes], listed)
            self._check_memory(listed)
        if not self.allows_probabilities:
            for index, term in enumerate(self.terms.values()):
                with inside("objective", index, about="the objective"):
                    validate_logits(self, term)
            for name, node in self.placed.items():
                with inside("nodes", *self.position_of(name, listed), about=f"node '{name}'"):
                    validate_logits(self, node)

    def _check_memory(self, listed: Sequence[Node]) -> None:
        width = np.dtype(self.method.dtype).itemsize
        sizes = {n: width * sum(leaf.size for leaf in jax.tree.leaves(w)) for n, w in self.weight_shapes().items()}
        memory = psutil.virtual_memory().total
        if COPIES_OF_WEIGHTS * sum(sizes.values()) > memory:
            largest = max(sizes, key=sizes.__getitem__)
            raise SpecError(
                f"the weights take {sum(sizes.values()) / 1e9:,.1f} GB, most of it in node '{largest}', and training "
                f"needs {COPIES_OF_WEIGHTS} copies but this machine has {memory / 1e9:.1f} GB of memory",
                "make that node smaller",
                *self.position_of(largest, listed),
            )

    def to_networkx(self) -> nx.DiGraph:
        """A copy. Each vertex has `kind`, `shape` and `dtype`; nodes and terms also `op`, `states` and `weights`."""
        return self.digraph.copy()
