"""The second pass: which blocks need solving. Only values that depend on a trainable weight get a co-state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from moreau_compile.compiler.layout import Layout, Loop, Stage, Step
from moreau_compile.ops.layer import Layer
from moreau_compile.rules import Rule


@dataclass(frozen=True, eq=False)
class Site:
    """One BP(φ): a block of a step's inputs, or some weights with all of the steps that use them."""

    name: str
    steps: tuple[Step, ...]
    rule: Rule
    batch_size: int
    inputs: tuple[str, ...] = ()
    """Empty for weights."""
    late: Mapping[str, Loop] = field(default_factory=dict)
    """Inputs that depend on no weight until this loop's second step."""

    @property
    def step(self) -> Step:
        return self.steps[0]

    @property
    def settings(self) -> dict[str, float]:
        return {f"{self.name}.{setting}": getattr(self.rule, setting) for setting in self.rule.traced}

    def rule_with(self, settings: Mapping[str, Any]) -> Rule:
        return self.rule.model_copy(update={name: settings[f"{self.name}.{name}"] for name in self.rule.traced})

    @property
    def positions(self) -> int:
        """How many vectors on the output's last axis go into one solve."""
        total = 0
        for step in self.steps:
            shared = [loop.length for loop, axes in zip(step.loops, step.weight_axes, strict=True) if axes is None]
            total += self.batch_size * math.prod(shared) * math.prod(step.type.shape[:-1])
        return total

    @property
    def columns(self) -> int:
        """For a layer: how many values each feature multiplies, with the bias's 1."""
        op, context = self.step.op, self.step.context
        assert isinstance(op, Layer)
        inputs = [jax.ShapeDtypeStruct(kind.shape, context.dtype) for kind in context.types]
        return sum(part.shape[-1] for part in jax.eval_shape(op.design, inputs).values())


def _spread(layout: Layout, stages: Sequence[Stage], active: set[str], late: dict[str, Loop]) -> None:
    for stage in stages:
        if isinstance(stage, Step):
            depends = layout.trains(stage.weights_key) or not active.isdisjoint(stage.inputs)
            if depends and stage.type.kind == "float":
                active.add(stage.key)
            continue
        active |= {inner for inner, outer in (stage.along | {stage.carry: stage.start}).items() if outer in active}
        _spread(layout, stage.body, active, late)
        if stage.result in active and stage.carry not in active:
            at_first = set(active)
            active.add(stage.carry)
            _spread(layout, stage.body, active, late)
            late |= dict.fromkeys(active - at_first, stage)
        if stage.carry in active:
            active.add(stage.key)


def active_values(layout: Layout) -> tuple[set[str], dict[str, Loop]]:
    """The values that depend on a trainable weight, and those that do so only after a loop's first step."""
    active: set[str] = set()
    late: dict[str, Loop] = {}
    _spread(layout, layout.stages, active, late)
    return active, late


def states_sites(step: Step, active: set[str], late: Mapping[str, Loop], batch_size: int) -> list[Site]:
    inputs = [key for key in dict.fromkeys(step.inputs) if key in active]
    apart = step.op.structure.carry and step.inputs[0] in inputs
    return [
        Site(
            f"{step.label}.states", (step,), step.states_rule, batch_size, tuple(block),
            {key: late[key] for key in block if key in late and len(block) > 1},
        )
        for block in ([inputs[:1], inputs[1:]] if apart else [inputs])
        if block and step.key in active
    ]  # fmt: skip


def weights_sites(layout: Layout, batch_size: int) -> list[Site]:
    groups: dict[str, list[Step]] = {}
    for step in layout.steps:
        if layout.trains(step.weights_key):
            groups.setdefault(step.key if step.reads_weight else str(step.weights_key), []).append(step)
    return [Site(f"{name}.weights", tuple(steps), steps[0].weights_rule, batch_size) for name, steps in groups.items()]
