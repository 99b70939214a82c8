"""The compiler's view of a graph: steps and loops in order, over values that each have a unique key.

A key is a dotted path, such as `stack.dense`. What else a pass keeps about a value goes under `note(key, …)`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moreau_compile.masks.axes import AxisMask, Masks, list_sources
from moreau_compile.ops.base import Context, Op
from moreau_compile.rules import GBP, Rule
from moreau_compile.structure import PyTree, ValueType


def note(key: str, topic: str) -> str:
    return f"{key}..{topic}"


ROWS = note("", "rows")
"""Which rows of the batch are real."""
ONCE = note("", "once")
"""A batch of one row, for terms on weights, which count once however many examples there are."""
KEY = note("", "key")


@dataclass(frozen=True, eq=False)
class Step:
    """One use of an op."""

    key: str
    label: str
    """The name that users know it by."""
    op: Op
    inputs: tuple[str, ...]
    context: Context
    type: ValueType
    loops: tuple[Loop, ...] = ()
    states_rule: Rule = field(default_factory=GBP)
    weights_key: str | None = None
    weights_rule: Rule = field(default_factory=GBP)
    cleared_inputs: tuple[int, ...] = ()
    """The indices of the inputs whose padding is overwritten before the op reads them."""
    pads_with_copies: bool = False
    """Whether it is overwritten with copies of valid entries, and not with zeros."""
    coefficient: float | None = None
    """Set on a term of the objective, whose value is this times the sum of the op's output."""
    once: bool = False
    reads_weight: bool = False
    """It only hands a weight to a term, so it is no part of that weight's subproblem."""

    @property
    def rows(self) -> str:
        return ONCE if self.once else self.loops[-1].rows if self.loops else ROWS

    @property
    def mask_sources(self) -> list[str]:
        """The names of the mask inputs that it reads."""
        return list_sources([mask for kind in (*self.context.types, self.type) for mask in kind.masks])

    @property
    def weight_axes(self) -> tuple[Any, ...]:
        return tuple(loop.per_step.get(self.weights_key or "") for loop in self.loops)


@dataclass(eq=False)
class Loop:
    """The one loop construct. `carry` begins as `start` and is then each step's `result`."""

    key: str
    start: str
    carry: str
    length: int
    along: dict[str, str]
    """The key of each element, and of the sequence that it comes from."""
    outer_rows: str
    mask: AxisMask | None
    """The mask of its steps."""
    carry_masks: Masks
    emits_all: bool
    reverse: bool
    result: str = ""
    body: list[Stage] = field(default_factory=list)
    per_step: dict[str, Any] = field(default_factory=dict)
    """For weights that change with the step, their `vmap` axes: 0, or a mapping where only some of them do."""

    @property
    def rows(self) -> str:
        """The rows that are real at this step."""
        return note(self.carry, "rows")

    @property
    def index(self) -> str:
        return note(self.carry, "index")

    @property
    def begun(self) -> str:
        """The rows that have already taken a real step."""
        return note(self.carry, "begun")

    def outer_reads(self, layout: Layout) -> list[str]:
        """The values from outside that every step sees whole."""
        return [key for key in dict.fromkeys(reads_of(self.body)) if self not in layout.loops_around(key)]

    def changing(self, weights: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The part of the weights to scan over."""
        return {
            key: weights[key] if axes == 0 else {name: weights[key][name] for name in axes if axes[name] == 0}
            for key, axes in self.per_step.items()
        }

    def at_step(self, weights: Mapping[str, PyTree], changed: Mapping[str, PyTree]) -> dict[str, PyTree]:
        merged = {key: own if self.per_step[key] == 0 else weights[key] | own for key, own in changed.items()}
        return {**weights, **merged}


Stage = Step | Loop


@dataclass(frozen=True)
class Owner:
    """How one node's weights are updated."""

    frozen: bool
    rate: float
    bounds: Mapping[str, tuple[float, float]]


@dataclass
class Layout:
    dtype: str
    mean: bool
    inputs: dict[str, ValueType]
    stages: list[Stage] = field(default_factory=list)
    output: str = ""
    owners: dict[str, Owner] = field(default_factory=dict)
    loops_of: dict[str, tuple[Loop, ...]] = field(default_factory=dict)
    """The loops around each value. On the tape it has one leading axis for each."""

    @property
    def steps(self) -> list[Step]:
        return list(steps_in(self.stages))

    @property
    def terms(self) -> list[Step]:
        return [step for step in self.steps if step.coefficient is not None]

    def trains(self, weights_key: str | None) -> bool:
        return weights_key is not None and not self.owners[weights_key].frozen

    def loops_around(self, key: str) -> tuple[Loop, ...]:
        return self.loops_of.get(key.partition("..")[0], ())

    def inside(self, loop: Loop, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if loop in self.loops_around(key)}

    def by_owner(self, weights: PyTree) -> dict[str, PyTree]:
        """The users' nested weights as a flat mapping."""
        flat = {}
        for key in self.owners:
            flat[key] = weights
            for name in key.split("."):
                flat[key] = flat[key][name]
        return flat

    @staticmethod
    def nested(flat: Mapping[str, PyTree]) -> PyTree:
        tree: dict[str, Any] = {}
        for key, value in flat.items():
            *scans, name = key.split(".")
            branch = tree
            for scan in scans:
                branch = branch.setdefault(scan, {})
            branch[name] = value
        return tree


def steps_in(stages: Sequence[Stage]) -> Iterator[Step]:
    for stage in stages:
        yield from steps_in(stage.body) if isinstance(stage, Loop) else [stage]


def reads_of(stages: Sequence[Stage]) -> Iterator[str]:
    for stage in stages:
        if isinstance(stage, Loop):
            yield from (stage.start, *stage.along.values(), *list_sources([stage.mask, *stage.carry_masks]))
            yield from reads_of(stage.body)
        else:
            yield from (*stage.inputs, *stage.mask_sources)
