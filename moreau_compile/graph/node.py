"""The declarations that a graph is made of. A spec and the Python builder both produce these."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from moreau_compile.errors import Fault, Faults, SpecError
from moreau_compile.masks.axes import Positions
from moreau_compile.ops.base import OPS, Context, Op
from moreau_compile.rules import GBP
from moreau_compile.rules.base import AnyRule
from moreau_compile.settings import Name, Names, NonNegative, Settings, Shape, as_mapping, choice, described, pick
from moreau_compile.structure import Kind, ValueType

_KINDS = {"float": "float", "int": "int", "bool": "bool", "float32": "float", "float64": "float"} | dict.fromkeys(
    ("int32", "int64", "uint8"), "int"
)


def _read_kind(entry: Any) -> str:
    name = entry if isinstance(entry, str) else getattr(entry, "__name__", str(entry))
    return _KINDS[pick(name, _KINDS, "dtype")]


def dtype_name(entry: Any) -> Any:
    """NumPy's and JAX's types may stand for their names."""
    return np.dtype(entry).name if isinstance(entry, type | np.dtype) else entry


class Input(Settings):
    shape: Shape = ()
    """Without the batch axis."""
    dtype: Annotated[Kind, BeforeValidator(described(_read_kind, "", _KINDS))] = "float"
    mask: str | None = None
    """The input that marks this sequence's real positions."""

    @property
    def type(self) -> ValueType:
        is_masked = self.mask is not None and self.shape
        masks = (Positions(str(self.mask), self.shape[0]), *[None] * (len(self.shape) - 1)) if is_masked else ()
        return ValueType(self.shape, self.dtype, masks)


class Refused(Op):
    """Stands in for an op whose fault is already reported, so that the nodes around it can still be checked."""

    arity: ClassVar[tuple[int, int | None]] = (0, None)
    takes_integers: ClassVar[bool] = True
    remedy: ClassVar[str] = "mend the other faults first"

    def check(self, context: Context) -> None:
        raise SpecError("it could not be read", self.remedy)


class Rules(Settings):
    """The rule for each block. One that is left out is inherited."""

    states: AnyRule | None = None
    weights: AnyRule | None = None
    running_cost: AnyRule | None = None
    """For the running cost of an `ode`."""

    @model_validator(mode="after")
    def _weights_rule_is_for_weights(self) -> Self:
        if self.weights and (self.weights.renormalize or getattr(self.weights, "solver", "") == "factored"):
            raise SpecError("renormalize and factored are for states alone", "move it to the states rule", "weights")
        return self

    def over(self, defaults: Rules) -> Rules:
        return Rules(**{block: getattr(self, block) or getattr(defaults, block) for block in Rules.model_fields})


class Declaration(Settings):
    """An op and its place in the graph. In a spec the two share one mapping."""

    op: Annotated[Op, BeforeValidator(OPS.read)]
    name: Name | None = None
    """Any text without a dot. By default it is made from the op's name, as in `dense` and `dense_2`."""
    inputs: Names | None = Field(None, alias="from")
    """By default the node before."""
    mask: str | None = None
    """The input that marks real positions. By default it comes with the values that the node reads."""

    def __init__(self, /, op: Any = None, **values: Any) -> None:
        super().__init__(op=op, **values)

    @classmethod
    def read(cls, entry: Any) -> Self:
        if isinstance(entry, cls | Op):
            return entry if isinstance(entry, cls) else cls(entry)
        settings = {"op": entry} if isinstance(entry, str) else as_mapping(entry)
        keys = set(cls.list_keys()) - {"op"}
        own = {key: settings.pop(key) for key in list(settings) if key in keys}
        faults = Faults()
        op = settings.get("op")
        try:
            op = op if isinstance(op, Op) else OPS.read(settings)
        except SpecError as error:
            faults.add(*map(cls._explain_misplaced_key, error.faults))
        with faults.catch():
            declaration = cls(op if isinstance(op, Op) else Refused(), **own)
        faults.raise_any()
        return declaration

    @classmethod
    def _explain_misplaced_key(cls, fault: Fault) -> Fault:
        """Return `fault`, with another remedy if it reports a node's key on a term or a term's key on a node."""
        other, owner = (Node, "a node") if issubclass(cls, Term) else (Term, "a term of `objective`")
        for key in set(other.list_keys()) - set(cls.list_keys()):
            if len(fault.address) == 1 and (fault.cause == f"unknown key '{key}'" or f"mean '{key}'?" in fault.remedy):
                return replace(fault, remedy=f"only {owner} takes `{key}`, so move it there or remove it")
        return fault

    def written(self) -> dict[str, Any]:
        entry = super().written()
        op = entry.pop("op")
        if len(entry.get("from", ())) == 1:
            entry["from"] = entry["from"][0]
        name = {"name": entry.pop("name")} if "name" in entry else {}
        return name | ({"op": op} if isinstance(op, str) else op) | entry

    @property
    def sources(self) -> dict[str, tuple[str | int, ...]]:
        """The names that it reads, each with the place where it says so."""
        found: dict[str, tuple[str | int, ...]] = dict.fromkeys(self.op.reads(), ("along",))
        return found | {name: ("from", position) for position, name in enumerate(self.inputs or ())}

    @property
    def mentions(self) -> set[str]:
        """Every name that it may depend on, with those in its expressions."""
        return {*self.sources, *(self.op.free_names() or ()), *filter(None, [self.mask])}


class Options(Settings):
    """How a node is trained."""

    rules: Rules = Rules()
    tie: str | None = None
    """Use this other node's weights."""
    frozen: bool = False
    """Keep the node's weights as they start."""
    rate: NonNegative = 1.0
    """Multiplies the update of the node's weights."""


class Node(Options, Declaration):
    inherited: Options | None = None
    """From the use of a block. The node takes each option that it can use and does not set itself."""

    @property
    def tied_to(self) -> str | None:
        return self.tie or (self.inherited.tie if self.inherited else None)

    def with_inherited_rules(self) -> Self:
        if self.inherited is None or self.op.structure.wiring:
            return self
        return self.model_copy(update={"rules": self.rules.over(self.inherited.rules)})

    def settled(self, has_weights: bool) -> Self:
        """The node with its other inherited options made its own."""
        if self.inherited is None:
            return self
        keys = {"tie", "frozen", "rate"} - self.model_fields_set if has_weights else ()
        return self.model_copy(update={key: getattr(self.inherited, key) for key in keys} | {"inherited": None})


class Term(Declaration):
    """One term of the objective. It may read a weight, as `node.weight`."""

    target: str | None = None
    """The input or node to compare with."""
    rule: AnyRule = GBP()
    coefficient: NonNegative = 1.0
    reduction: Annotated[str, choice("mean", "sum")] | None = None
    """Over the batch, and the same for every term. By default `mean`."""

    @model_validator(mode="after")
    def _rule_is_for_an_objective(self) -> Self:
        if getattr(self.rule, "solver", "") == "factored":
            raise SpecError("the factored solver is for dense nodes and plain cells", "use another solver", "rule")
        return self

    @property
    def sources(self) -> dict[str, tuple[str | int, ...]]:
        return super().sources | ({self.target: ("target",)} if self.target else {})


def as_nodes(entries: Any) -> tuple[Any, ...]:
    if not isinstance(entries, list | tuple) or not entries:
        raise SpecError("this is not a list of nodes", "write one or more, each on a line that starts with '- '")
    return tuple(entries)


def read_nodes(entries: Any) -> tuple[Node, ...]:
    """Read a list of nodes, reporting the faults of all of them."""
    faults, nodes = Faults(), []
    for position, entry in enumerate(as_nodes(entries)):
        with faults.catch(position):
            nodes.append(Node.read(entry))
    faults.raise_any()
    return tuple(nodes)
