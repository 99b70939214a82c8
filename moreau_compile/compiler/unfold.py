"""The first pass: a graph becomes steps and loops, with short forms expanded and ties resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from moreau_compile.arrays import named_leaves
from moreau_compile.compiler.layout import ROWS, Layout, Loop, Owner, Stage, Step
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.scan import CARRY
from moreau_compile.graph.scope import Placed, Scope
from moreau_compile.graph.shapes import enable_dtype, sequence_of
from moreau_compile.ops.base import Context, Inputs, Op
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.recurrence import Recurrence, Zeros
from moreau_compile.ops.wiring import MovePositions
from moreau_compile.rules import GBP
from moreau_compile.structure import PyTree, ValueType


class ReadWeight(Op):
    """A weight as a value, so that every term of the objective is a function of values alone."""

    path: str

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return named_leaves(weights)[self.path]


@dataclass(frozen=True)
class _Place:
    """Where a scope's nodes go."""

    stages: list[Stage]
    loops: tuple[Loop, ...] = ()
    prefix: str = ""
    weights_prefix: str = ""
    frozen: bool = False
    rate: float = 1.0


def unfold(graph: Graph) -> Layout:
    with enable_dtype(graph.dtype):
        return _Unfolder(graph).layout


def _list_cleared_inputs(op: Op, types: Sequence[ValueType], stored_types: Sequence[ValueType]) -> tuple[int, ...]:
    """Return the indices of the masked inputs whose padding `op` must not read.

    A stored value has zeros in its padding, but a subproblem would move them. That is harmless only where the op acts
    on each position alone. `stored_types` lack the masks that only this node gives its inputs.
    """

    def is_positionwise(index: int) -> bool:
        is_dense = isinstance(op, Layer) and op.kernel_of_input(index) and not any(types[index].masks[-1:])
        return bool(is_dense or op.structure.elementwise) and types[index] == stored_types[index]

    return tuple(index for index, kind in enumerate(types) if any(kind.masks) and not is_positionwise(index))


def _clear_masked_inputs(step: Step) -> Step:
    return replace(step, cleared_inputs=tuple(index for index, x in enumerate(step.context.types) if any(x.masks)))


class _Unfolder:
    def __init__(self, graph: Graph) -> None:
        self.layout = Layout(graph.method.dtype, graph.reduction == "mean", dict(graph.given), output=str(graph.last))
        self.places: dict[Scope, _Place] = {}
        self.add_scope(graph, _Place(self.layout.stages))
        for term in graph.terms.values():
            self.add_term(graph, term)

    def key_of(self, scope: Scope, name: str) -> str:
        return self.places[scope.home_of(name) or scope].prefix + name

    def emit(self, place: _Place, step: Step) -> str:
        place.stages.append(replace(step, loops=place.loops, context=replace(step.context, dtype=self.layout.dtype)))
        self.layout.loops_of[step.key] = place.loops
        return step.key

    def step_of(self, scope: Scope, node: Placed) -> Step:
        key, inputs = self.places[scope].prefix + node.name, tuple(self.key_of(scope, name) for name in node.reads)
        op, context = node.declaration.op, node.context
        return Step(
            key, key, op, inputs, context, node.type, states_rule=node.rules.states or GBP(),
            weights_rule=node.rules.weights or GBP(), pads_with_copies=node.mask_plan.pads_with_copies,
            cleared_inputs=_list_cleared_inputs(op, context.types, [scope.type_of(name) for name in node.reads])
            if node.mask_sources else (),
        )  # fmt: skip

    def emit_node(self, place: _Place, node: Placed, step: Step) -> None:
        """Emit `step`, between steps that move the valid positions if its op needs them consecutive."""
        if (packed_types := node.mask_plan.packed_inputs) is None:
            self.emit(place, step)
            return

        def emit_move(key: str, source: str, source_type: ValueType, target_type: ValueType) -> str:
            op, context = MovePositions(masks=target_type.masks), Context((source,), (source_type,))
            return self.emit(place, Step(key, step.label, op, (source,), context, target_type))

        inputs = tuple(
            emit_move(f"{step.key}.packed_{index}", source, kind, packed) if any(kind.masks) else source
            for index, (source, kind, packed) in enumerate(
                zip(step.inputs, step.context.types, packed_types, strict=True)
            )
        )
        packed_step = replace(step, inputs=inputs, context=replace(step.context, types=packed_types))
        packed_step = replace(packed_step, type=step.type.with_masks(node.mask_plan.packed_output))
        if step.coefficient is not None or packed_step.type == step.type:
            self.emit(place, packed_step)
        else:
            emit_move(
                step.key, self.emit(place, replace(packed_step, key=f"{step.key}.packed")), packed_step.type, step.type
            )

    def add_scope(self, scope: Scope, place: _Place) -> None:
        self.places[scope] = place
        for node in scope.placed.values():
            home, owner = scope.owner_of(node.name)
            weights_key = self.places[home].weights_prefix + owner.name
            frozen = self.places[home].frozen or owner.declaration.frozen
            rate = self.places[home].rate * owner.declaration.rate
            step = self.step_of(scope, node)
            if node.body:
                self.add_scan(
                    scope, node, step, replace(place, weights_prefix=f"{weights_key}.", frozen=frozen, rate=rate)
                )
                continue
            if node.has_weights:
                self.layout.owners.setdefault(weights_key, Owner(frozen, rate, owner.declaration.op.bounds()))
                step = replace(step, weights_key=weights_key, op=step.op.freeze() if frozen else step.op)
            if isinstance(step.op, Recurrence):
                self.add_recurrence(place, node, step, step.op)
            else:
                self.emit_node(place, node, step)

    def open_loop(self, place: _Place, node: Placed, key: str, stem: str, **shape: Any) -> tuple[Loop, _Place]:
        """Append a loop, and return it with the place of its body. `stem` opens the keys of its values."""
        rows, emits_all = place.loops[-1].rows if place.loops else ROWS, node.declaration.op.output == "all"
        masks = {"mask": node.step_mask, "carry_masks": node.type.masks[emits_all:]}
        loop = Loop(key, carry=f"{stem}.{CARRY}", outer_rows=rows, emits_all=emits_all, **masks, **shape)
        place.stages.append(loop)
        inner = replace(place, stages=loop.body, loops=(*place.loops, loop), prefix=f"{stem}.")
        self.layout.loops_of |= {key: place.loops} | dict.fromkeys([loop.carry, *loop.along], inner.loops)
        return loop, inner

    def add_scan(self, scope: Scope, node: Placed, whole: Step, place: _Place) -> None:
        scan, key, body = node.declaration.op, whole.key, node.body
        assert body is not None
        if scan.carry_shape is None:
            start = whole.inputs[0]
        else:
            zeros = Step(
                f"{key}.{CARRY}.start", key, Zeros(shape=scan.carry_shape), (), Context((), ()), body.given[CARRY]
            )
            start = self.emit(place, zeros)
        along = {f"{key}.{name}": self.key_of(scope, name) for name in scan.along}
        loop, inner = self.open_loop(
            place, node, key, key, start=start, length=node.length, along=along, reverse=scan.reverse
        )
        self.add_scope(body, inner)
        loop.result = self.key_of(body, str(body.last))
        if not scan.shared:
            loop.per_step = {owner: 0 for owner in self.layout.owners if owner.startswith(inner.weights_prefix)}

    def add_recurrence(self, place: _Place, node: Placed, whole: Step, op: Recurrence) -> None:
        form, key = op.unfold(node.context), whole.key
        whole = replace(whole, type=form.carry)
        start_weights = whole.weights_key if form.start_has_weights else None
        start = replace(whole, key=f"{key}.start", op=form.start, states_rule=GBP(), weights_key=start_weights)
        if isinstance(form.start, Zeros):
            start = replace(start, inputs=(), context=Context((), ()), cleared_inputs=())
        sources = dict(zip(node.context.names, whole.inputs, strict=True))
        elements = {name: f"{key}.along.{name}" for name in form.along}
        loop, inner = self.open_loop(
            place, node, f"{key}.states" if form.readout else key, key, start=self.emit(place, start),
            length=form.length, along={elements[name]: sources[name] for name in form.along}, reverse=form.reverse,
        )  # fmt: skip
        if form.per_step:
            mixed = {name: 0 if name in form.per_step else None for name in node.weights}
            loop.per_step = {str(whole.weights_key): mixed if None in mixed.values() else 0}

        others = (loop.index,) * form.timed + tuple((sources | elements)[name] for name in node.context.names)
        cell = replace(whole, key=f"{key}.step", op=form.cell, inputs=(loop.carry, *others))
        loop.result = self.emit(inner, _clear_masked_inputs(replace(cell, context=form.cell_context(node.context))))
        if form.cost:
            context, label = form.cost_context(node.context, node.weights), f"{key}.running_cost"
            kinds = dict(zip(context.names, context.types, strict=True))
            read = [self.read(inner, label, str(whole.weights_key), name, kinds[name]) for name in form.cost_weights]
            cost = Step(label, label, form.cost, (loop.result, *others, *read), context, ValueType(), coefficient=1.0)
            self.emit(inner, replace(_clear_masked_inputs(cost), states_rule=node.rules.running_cost or GBP()))
        if form.readout:
            states = sequence_of(form.carry, form.length, node.step_mask) if loop.emits_all else form.carry
            context = Context((key,), (states,))
            self.emit(place, Step(key, key, form.readout, (loop.key,), context, node.type))

    def read(self, place: _Place, term: str, owner: str, path: str, kind: ValueType) -> str:
        step = Step(f"{term}.{owner}.{path}", term, ReadWeight(path=path), (), Context((), ()), kind, weights_key=owner)
        return self.emit(place, replace(step, reads_weight=True, once=not place.loops))

    def add_term(self, graph: Graph, term: Placed) -> None:
        place, step = self.places[graph], self.step_of(graph, term)
        if "." in term.reads[0]:
            keys = {}
            for path, kind in dict(zip(term.reads, term.context.types, strict=True)).items():
                owner = next(owner for owner in self.layout.owners if path.startswith(f"{owner}."))
                keys[path] = self.read(place, term.name, owner, path.removeprefix(f"{owner}."), kind)
            step = replace(step, inputs=tuple(keys[path] for path in term.reads), once=True)
        self.emit_node(place, term, replace(step, coefficient=term.declaration.coefficient))
