"""A networkx graph of nodes that can name each other: a whole graph, or the body of a scan."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import networkx as nx

from moreau_compile.errors import Faults, SpecError, inside, suggest
from moreau_compile.expressions.syntax import NAMED_NUMBERS
from moreau_compile.graph.existing_run import is_existing_run
from moreau_compile.graph.masks import (
    MaskPlan,
    apply_declared_mask,
    bind_masks,
    plan_masks,
    plan_untracked_masks,
    resolve_unaligned,
)
from moreau_compile.graph.node import Declaration, Node, Rules, Term
from moreau_compile.graph.ordering import dependency_order, with_names
from moreau_compile.graph.scan import CARRY, Scan
from moreau_compile.graph.shapes import infer_output, infer_weights, sequence_of, stacked, tracing, validate_inputs
from moreau_compile.masks.axes import Positions, format_masks, list_sources
from moreau_compile.masks.propagation import unify_masks
from moreau_compile.ops.base import Context, Op
from moreau_compile.ops.expr import Expr
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.recurrence import Recurrence
from moreau_compile.ops.recurrent import RNN, Recurrent
from moreau_compile.rules import GBP, Rule
from moreau_compile.structure import PyTree, ValueType


@dataclass(frozen=True)
class Placed:
    """A declaration with its names resolved and its shapes inferred."""

    name: str
    declaration: Any
    reads: tuple[str, ...]
    context: Context
    type: ValueType
    rules: Rules
    """Those in force: the node's own, or else the defaults that apply to it."""
    weights: PyTree = None
    """The shapes of the weights that it uses, whether it owns them or is tied."""
    mask_plan: MaskPlan = field(default_factory=MaskPlan)
    step_mask: Any = None
    """For a loop, the mask of its steps."""
    body: Scope | None = None
    length: int = 0

    @property
    def mask_sources(self) -> list[str]:
        """The names of the mask inputs that it reads."""
        return list(self.context.mask_sizes)

    @property
    def has_weights(self) -> bool:
        return bool(jax.tree.leaves(self.weights))


class Inference(NamedTuple):
    input_types: tuple[ValueType, ...]
    """With the masks that the op gives to inputs that had none."""
    output_type: ValueType
    weights: PyTree
    mask_plan: MaskPlan


def _infer_types(op: Op, context: Context, mask: Positions | None, data_indices: tuple[int, ...]) -> Inference:
    """`mask` is from the node's `mask` key, and `data_indices` are those of a term's inputs that no node computes."""
    try:
        return _infer_tracked_types(op, context, mask, data_indices)
    except SpecError:
        if not is_existing_run.get() or isinstance(op, Recurrence) or not any(any(x.masks) for x in context.types):
            raise
    unmasked = replace(context, types=tuple(x.with_masks((None,) * len(x.shape)) for x in context.types))
    _, output, weights, _ = _infer_tracked_types(op, unmasked, None, ())
    plan = plan_untracked_masks(op, context, unmasked.types, output)
    return Inference(context.types, output.with_masks(plan.output), weights, plan)


def _infer_tracked_types(op: Op, context: Context, mask: Positions | None, data_indices: tuple[int, ...]) -> Inference:
    validate_inputs(op, context)
    with tracing(context):
        weights = infer_weights(op, context)
        output, plan = infer_output(op, weights, context), MaskPlan()
        if any(any(kind.masks) for kind in context.types):
            propagate = partial(plan_masks, op, weights)
            context, plan, unaligned = bind_masks(context, propagate)
            undecided = set() if isinstance(op, Recurrence) else unaligned if mask else unaligned & {*data_indices}
            types = resolve_unaligned(context, undecided, mask)
            if types != context.types:
                context, plan, _ = bind_masks(replace(context, types=types), propagate)
    return Inference(context.types, output.with_masks(plan.output), weights, plan)


class Scope:
    def __init__(self, defaults: Rules, constants: Mapping[str, Any], dtype: str, parent: Scope | None = None) -> None:
        self.digraph: nx.DiGraph = nx.DiGraph()
        self.defaults, self.constants, self.dtype, self.parent = defaults, constants, dtype, parent
        self.placed: dict[str, Placed] = {}
        self.given: dict[str, ValueType] = {}
        """The values that no node here computes: the graph's inputs, or a body's carry and elements."""
        self.listed: list[str] = []
        """The nodes in the order in which they were written. In `placed` each follows what it reads."""
        self.inferred: dict[Any, Inference] = parent.inferred if parent else {}

    @property
    def last(self) -> str | None:
        return self.listed[-1] if self.listed else None

    def give(self, name: str, kind: ValueType) -> None:
        self._claim(name)
        self.given[name] = kind
        self.digraph.add_node(name, kind="input", shape=kind.shape, dtype=kind.kind)

    def _claim(self, name: str) -> None:
        if name in self.given or name in self.placed or (name in self.digraph and not self.parent):
            raise SpecError(f"the name '{name}' is used twice", "rename one of them", "name")

    def chain(self) -> Iterator[Scope]:
        """This scope and those around it, from the inside out."""
        yield self
        yield from self.parent.chain() if self.parent else ()

    def home_of(self, name: str) -> Scope | None:
        return next((scope for scope in self.chain() if name in scope.given or name in scope.placed), None)

    def visible_names(self) -> list[str]:
        return [name for scope in self.chain() for name in (*scope.given, *scope.placed)]

    def type_of(self, name: str) -> ValueType:
        if (home := self.home_of(name)) is None:
            raise SpecError(f"nothing is named '{name}'", suggest(name, self.visible_names()))
        return home.given[name] if name in home.given else home.placed[name].type

    def extend(self, nodes: Sequence[Node], refused: Collection[str] = ()) -> None:
        """Add nodes that may name each other in any order, reporting the faults of all of them.

        A node that depends on a faulty one, or on a name in `refused`, is passed over.
        """
        nodes = with_names(nodes, self.visible_names())
        previous = [self.last or next(iter(self.given), None), *(node.name for node in nodes)]
        nodes = [self.with_inputs(node, before) for node, before in zip(nodes, previous, strict=False)]
        faults, visible = Faults(), set(self.visible_names())
        waiting = {str(node.name) for node in nodes} | {*refused}
        for position, needs in dependency_order(nodes, visible, faults):
            node = nodes[position]
            needs -= {str(node.name)}
            if waiting.isdisjoint(needs) and not any(name in refused for name in node.mentions):
                with faults.catch(position, about=f"node '{node.name}'"):
                    self._add(node)
                    waiting.discard(str(node.name))
        faults.raise_any()
        self.listed += [str(node.name) for node in nodes]

    def with_inputs(self, declaration: Any, previous: str | None) -> Any:
        """The declaration with `from` spelt out."""
        if declaration.inputs is not None:
            return declaration
        op, root = declaration.op, list(self.chain())[-1]
        if (free := op.free_names()) is not None:
            known = {*root.given, *self.constants, *NAMED_NUMBERS, "target"} - {"x"}
            reads_previous = not known.issuperset(free)
        else:
            reads_previous = not (isinstance(op, Scan) and op.carry_shape is not None)
        return declaration.model_copy(update={"inputs": (previous,) if reads_previous and previous else ()})

    def _add(self, node: Node) -> None:
        self._claim(str(node.name))
        if not node.inputs and node.op.arity[0] and not self.given:
            raise SpecError("there is no input to read", "declare one under `inputs`, or add `data`")
        node = node.with_inherited_rules()
        placed = self._place_scan(node, node.op) if isinstance(node.op, Scan) else self.place(node)
        node = placed.declaration.settled(placed.has_weights)
        placed = replace(placed, declaration=node)
        self._check_options(node, placed)
        self.placed[placed.name] = placed
        self.link(placed, "node")

    def link(self, placed: Placed, kind: str) -> None:
        declaration = placed.declaration
        self.digraph.add_node(
            placed.name, kind=kind, op=declaration.op, shape=placed.type.shape, dtype=placed.type.kind,
            states=placed.rules.states, weights=placed.rules.weights, declaration=declaration,
        )  # fmt: skip
        for name in (*placed.reads, *placed.mask_sources):
            self.digraph.add_edge(name.partition(".")[0], placed.name)

    def place(self, declaration: Declaration) -> Placed:
        """Resolve what a node or a term reads, and infer its shapes."""
        op, name = declaration.op, str(declaration.name)
        reads, context = self._context(declaration)
        sequences = op.reads() or (
            reads[:1] if isinstance(op, Recurrent) else () if isinstance(op, Recurrence) else reads
        )
        context, mask = self._apply_mask_key(declaration, reads, context, sequences)
        is_term = isinstance(declaration, Term)
        data_indices = tuple(index for index, read in enumerate(reads) if is_term and read in self.given)
        types, output, weights, mask_plan = self._infer(op, context, mask, data_indices)
        context, step_mask = replace(context, types=types), None
        if isinstance(op, Recurrence) and any(any(kind.masks) for kind in types):
            with tracing(context):
                step_mask = op.unfold(context).unify_step_masks(context)
        rules = self._rules(declaration)
        return Placed(name, declaration, reads, context, output, rules, weights, mask_plan, step_mask)

    def _infer(self, op: Op, context: Context, mask: Positions | None, data_indices: tuple[int, ...]) -> Inference:
        """Tracing takes milliseconds, so equal ops on equal shapes share one trace."""
        uses_names = op.free_names() is not None or bool(context.mask_input_indices)
        try:
            hash(key := (op, context.types, mask, data_indices, context.names if uses_names else ()))
        except TypeError:
            return _infer_types(op, context, mask, data_indices)
        if key not in self.inferred:
            self.inferred[key] = _infer_types(op, context, mask, data_indices)
        return self.inferred[key]

    def _context(self, declaration: Declaration) -> tuple[tuple[str, ...], Context]:
        for name, address in declaration.sources.items():
            with inside(*address):
                self.type_of(name)
        reads = [*(declaration.inputs or ())]
        reads += [name for name in declaration.op.reads() if name not in reads]
        names = [name.rpartition(".")[2] for name in reads]
        if isinstance(declaration, Term) and declaration.target:
            reads, names = [*reads, declaration.target], [*names, "target"]
        # An expression may name an input of the graph without listing it.
        inputs = list(self.chain())[-1].given
        aliases = declaration.op.names if isinstance(declaration.op, Expr) else ()
        hidden = {
            "x",
            *names,
            *aliases,
            *self.constants,
            *(state for name in reads for state, _ in self.type_of(name).fields),
        }
        named = list(dict.fromkeys(n for n in declaration.op.free_names() or () if n in inputs and n not in hidden))
        reads, names = reads + named, names + named
        return tuple(reads), Context(tuple(names), tuple(map(self.type_of, reads)), self.dtype, self.constants)

    def _apply_mask_key(
        self, declaration: Declaration, reads: Sequence[str], context: Context, sequences: Sequence[str]
    ) -> tuple[Context, Positions | None]:
        """Return the context with the declaration's `mask` on the inputs in `sequences`, and that mask."""
        if declaration.mask is None:
            return context, None
        indices = [index for index, name in enumerate(reads) if name in sequences]
        with inside("mask"):
            self.check_mask(declaration.mask, [context.types[index] for index in indices], allow_inherited=True)
        mask = Positions(declaration.mask, list(self.chain())[-1].given[declaration.mask].size)
        return replace(context, types=apply_declared_mask(context.types, indices, mask)), mask

    def check_mask(self, name: str, sequences: Sequence[ValueType], allow_inherited: bool = False) -> None:
        inputs = list(self.chain())[-1].given
        if name not in inputs:
            raise SpecError(f"no input is named '{name}'", suggest(name, inputs))
        if allow_inherited and any(name in list_sources(kind.masks) for kind in sequences):
            return
        shape = inputs[name].shape
        if len(shape) != 1 or all(kind.shape[:1] != shape for kind in sequences):
            shapes = " and ".join(str(kind.shape) for kind in sequences)
            raise SpecError(f"the mask '{name}' has shape {shape}, for {shapes}", "give it one entry a position")

    def _rules(self, declaration: Any) -> Rules:
        if isinstance(declaration, Term):
            return Rules(states=declaration.rule)
        plain = Rules(states=GBP(), weights=GBP(), running_cost=GBP())
        return declaration.rules.over(plain if declaration.op.structure.wiring else self.defaults.over(plain))

    def _place_scan(self, node: Node, scan: Scan) -> Placed:
        reads, context = self._context(node)
        if len(node.inputs or ()) != (scan.carry_shape is None):
            raise SpecError("a scan needs one start", "name one node in `from`, or give `carry_shape` for zeros")
        carry = context.types[0] if scan.carry_shape is None else ValueType(scan.carry_shape)
        context.require(carry.kind == "float", "a start of real numbers", "give `carry_shape`, or another `from`")
        lengths = {self.type_of(name).shape[:1] for name in scan.along} | ({(scan.length,)} if scan.length else set())
        context.require(len(lengths) == 1 and () not in lengths, f"sequences of {scan.length or 'equally many'} steps")
        (length,) = lengths.pop()

        context, _ = self._apply_mask_key(node, reads, context, scan.along)
        types = dict(zip(reads, context.types, strict=True))
        mask = unify_masks(*(types[name].masks[0] for name in scan.along))
        types |= {name: types[name].with_masks((mask, *types[name].masks[1:])) for name in scan.along}
        context, rules = replace(context, types=tuple(types[name] for name in reads)), self._rules(node)
        elements = {name: types[name].element() for name in scan.along}
        body = self._place_body(scan, rules, carry, elements)
        carry = body.given[CARRY]
        settled = tuple(body.placed[name].declaration for name in body.listed)
        node = node.model_copy(update={"op": scan.model_copy(update={"body": settled})})
        output = sequence_of(carry, length, mask) if scan.output == "all" else carry
        outer = [name for name in body.digraph if name not in body.given and name not in body.placed]
        weights = body.weight_shapes() if scan.shared else stacked(body.weight_shapes(), length)
        reads = tuple(dict.fromkeys([*reads, *outer]))
        return Placed(str(node.name), node, reads, context, output, rules, weights, MaskPlan(), mask, body, length)

    def _place_body(self, scan: Scan, rules: Rules, carry: ValueType, elements: Mapping[str, ValueType]) -> Scope:
        """Return the scope of a scan's body. The carry takes the masks of the body's result."""
        body = Scope(rules, self.constants, self.dtype, self)
        for name, kind in ((CARRY, carry), *((name, elements[name]) for name in scan.along)):
            body.give(name, kind)
        with inside("body"):
            body.extend(scan.body)
            body.check_all_read([str(body.last)], scan.body)
        result, address = body.type_of(str(body.last)), ("body", len(scan.body) - 1)
        if result.shape != carry.shape or result.kind != "float":
            cause = f"the carry has shape {carry} but the body's last node '{body.last}' has shape {result}"
            raise SpecError(cause, "make them equal, with `carry_shape` or another `from`", *address)
        if any(old and old != new for old, new in zip(carry.masks, result.masks, strict=True)):
            cause = (
                f"the carry has the masks {format_masks(carry.masks)} but the body's last node '{body.last}' has "
                f"{format_masks(result.masks) or 'none'}"
            )
            raise SpecError(cause, "keep the positions on the same axis, or pool them before the scan", *address)
        if result.masks != carry.masks:
            return self._place_body(scan, rules, carry.with_masks(result.masks), elements)
        return body

    def weight_shapes(self) -> dict[str, PyTree]:
        return {name: p.weights for name, p in self.placed.items() if p.has_weights and not p.declaration.tie}

    def check_all_read(self, ends: Sequence[str], listed: Sequence[Node] = ()) -> None:
        """Refuse nodes that lead to none of `ends`."""
        read = {*ends}.union(*(nx.ancestors(self.digraph, end) for end in ends))
        faults = Faults()
        for name in self.placed:
            if name not in read and not any(after in self.placed for after in self.digraph.successors(name)):
                with faults.catch(*self.position_of(name, listed)):
                    raise SpecError(f"nothing reads node '{name}'", "name it in a later node's `from`, or remove it")
        faults.raise_any()

    def position_of(self, name: str, listed: Sequence[Node]) -> list[int]:
        """The address of a node within the list that it came from; empty if it came from none."""
        earlier = [other for other in self.visible_names() if other not in self.placed]
        return [position for position, node in enumerate(with_names(listed, earlier)) if node.name == name]

    def owner_of(self, name: str) -> tuple[Scope, Placed]:
        """The node that holds the weights which the named node uses."""
        home = self.home_of(name)
        if home is None or name not in home.placed:
            nodes = [other for scope in self.chain() for other in scope.placed]
            raise SpecError(f"no earlier node is named '{name}'", suggest(name, nodes))
        tie = home.placed[name].declaration.tie
        return home.owner_of(tie) if tie else (home, home.placed[name])

    def _check_options(self, node: Node, placed: Placed) -> None:
        for key in ("tie", "frozen", "rate"):
            if not (placed.has_weights or placed.body) and getattr(node, key) != Node.model_fields[key].default:
                raise SpecError(f"{node.op.label} has no weights for `{key}` to act on", "remove it", key)
        factorable = isinstance(node.op, RNN | Scan) or (isinstance(node.op, Layer) and node.op.kernel_of_input(0))
        if getattr(node.rules.states, "solver", "") == "factored" and not factorable:
            raise SpecError("the factored solver is for dense and rnn nodes", "use another solver", "rules", "states")
        if node.tie:
            with inside("tie"):
                _check_tie(placed, self.owner_of(node.tie)[1])


def _check_tie(placed: Placed, owner: Placed) -> None:
    own, other = (jax.tree.map(lambda leaf: leaf.shape, side.weights) for side in (placed, owner))
    if own != other:
        raise SpecError(f"it needs weights of shapes {own} but '{owner.name}' has {other}", "make the shapes equal")
    if _weights_rules(placed) != _weights_rules(owner):
        cause = f"it is tied to '{owner.name}' but their weights rules differ"
        raise SpecError(cause, "give both the same rule: shared weights have one subproblem")
    for key in ("frozen", "rate"):
        if getattr(placed.declaration, key) not in (Node.model_fields[key].default, getattr(owner.declaration, key)):
            raise SpecError(f"its `{key}` differs from that of '{owner.name}'", f"set it on '{owner.name}' alone")


def _weights_rules(placed: Placed) -> list[Rule | None]:
    if placed.body is None:
        return [placed.rules.weights] if placed.has_weights else []
    return [rule for inner in placed.body.placed.values() for rule in _weights_rules(inner)]
