"""The backward pass, in two phases: a reverse walk for the co-states, then one solve for each group of weights."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import cast_to_varying, divide, get_varying_axes, keep, lead, norm
from moreau_compile.compiler import states, weights
from moreau_compile.compiler.call import Call, Tape
from moreau_compile.compiler.forward import row_share
from moreau_compile.compiler.layout import Loop, Stage, Step, note, steps_in
from moreau_compile.compiler.plan import Plan
from moreau_compile.compiler.sites import Site
from moreau_compile.compiler.uses import Task, Use
from moreau_compile.rules import Block
from moreau_compile.solvers import Report
from moreau_compile.structure import PyTree

Weights = Mapping[str, PyTree]


class Outcome(NamedTuple):
    """What an oracle finds."""

    directions: dict[str, PyTree]
    """For the weights that train."""
    reports: dict[str, Report]
    costates: dict[str, jax.Array]
    kept: Mapping[str, PyTree] = {}
    """The buffers of the strategies that keep something, by site."""


@dataclass
class _Found:
    """What a walk over some stages gathers. A co-state that is absent is zero, and costs nothing."""

    pending: dict[str, jax.Array] = field(default_factory=dict)
    """The co-states of values whose own step is yet to come."""
    costates: dict[str, jax.Array] = field(default_factory=dict)
    reports: dict[str, Report] = field(default_factory=dict)

    def send(self, key: str, costate: PyTree) -> None:
        self.pending[key] = jax.tree.map(jnp.add, self.pending[key], costate) if key in self.pending else costate

    def record(self, name: str, report: Report | None) -> None:
        if report is not None:
            known = self.reports.get(name, report.worst())
            self.reports[name] = jax.tree.map(jnp.maximum, known, report.worst())


@dataclass(frozen=True)
class _Walk:
    plan: Plan
    settings: Mapping[str, Any]
    prepared: Mapping[Site, PyTree]

    def over(self, stages: Sequence[Stage], own: Weights, values: Mapping[str, Any], found: _Found) -> _Found:
        for stage in reversed(stages):
            if isinstance(stage, Loop):
                self.loop(stage, own, values, found)
            elif stage.key in self.plan.active and (stage.key in found.pending or stage.coefficient is not None):
                self.step(stage, own.get(stage.weights_key or "", {}), values, found)
        return found

    def step(self, step: Step, own: PyTree, values: Mapping[str, Any], found: _Found) -> None:
        call = Call.of(step, values.get, training=True)
        if step.coefficient is None:
            costate = call.cleared(found.pending.pop(step.key))
        else:
            costate = jnp.where(call.rows, self.settings["alpha"], 0).astype(step.context.dtype)
            costate = cast_to_varying(costate, get_varying_axes(values[step.key]))
        found.costates[step.key] = costate
        if step.key in self.plan.sums:
            found.send(self.plan.sums[step.key], Block(call.outputs, own, costate).gradient())
        for site, strategy in self.plan.states[step.key]:
            live = {key: values[loop.begun] for key, loop in site.late.items()}
            rule = site.rule_with(self.settings)
            task = states.Task(site, rule, own, call, costate, self.prepared.get(site), live)
            with strategy.use_precision():
                sent, report = strategy.solve(task)
            found.record(site.name, report)
            for key, part in (_renormalized(sent, costate) if rule.renormalize else sent).items():
                found.send(key, part)

    def loop(self, loop: Loop, own: Weights, values: Mapping[str, Any], found: _Found) -> None:
        layout, active = self.plan.layout, self.plan.active
        incoming = found.pending.pop(loop.key, None)
        has_terms = any(step.coefficient is not None and step.key in active for step in steps_in(loop.body))
        if incoming is None and not has_terms:
            return
        emitted = incoming.swapaxes(0, 1) if incoming is not None and loop.emits_all else None
        at_end = jnp.zeros_like(values[loop.start]) if incoming is None or loop.emits_all else incoming
        at_end = cast_to_varying(at_end, get_varying_axes(values[loop.key]))
        outer = {key: jnp.zeros_like(values[key]) for key in loop.outer_reads(layout) if key in active}
        summing = [step for step in steps_in(loop.body) if step.key in self.plan.sums]
        outer |= {self.plan.sums[s.key]: jax.tree.map(jnp.zeros_like, own[str(s.weights_key)]) for s in summing}

        def retreat(carried: tuple[jax.Array, Tape], sliced: tuple[Tape, Weights, Any]) -> tuple[Any, Any]:
            (costate, totals), (current, changed, from_output) = carried, sliced
            taken = current[loop.rows] if loop.mask else None
            costate = costate if from_output is None else costate + keep(taken, from_output)
            inner = _Found({loop.result: keep(taken, costate)})
            self.over(loop.body, loop.at_step(own, changed), ChainMap(current, values), inner)  # type: ignore[arg-type]
            before = inner.pending.get(loop.carry, jnp.zeros_like(costate))
            before = before if taken is None else jnp.where(lead(taken, costate), before, costate)
            for key, total in totals.items():
                inner.send(key, total)
            totals = {key: inner.pending[key] for key in totals}
            elements = {key: inner.pending[key] for key in loop.along if key in inner.pending}
            return (before, totals), (elements, inner.costates, inner.reports)

        sliced = (layout.inside(loop, values), loop.changing(own), emitted)
        (at_start, totals), gathered = jax.lax.scan(retreat, (at_end, outer), sliced, reverse=not loop.reverse)
        elements, costates, reports = gathered
        found.costates |= costates
        sent = [(loop.along[key], costate.swapaxes(0, 1)) for key, costate in elements.items()]
        for key, costate in [*sent, *totals.items(), *[(loop.start, at_start)] * (loop.start in active)]:
            found.send(key, costate)
        for name, report in reports.items():
            found.record(name, report)


def _renormalized(sent: dict[str, jax.Array], incoming: jax.Array) -> dict[str, jax.Array]:
    sizes = jax.vmap(norm)(sent)
    wanted = jax.vmap(norm)(incoming)
    return {key: divide(part, lead(sizes, part)) * lead(wanted, part) for key, part in sent.items()}


def backward(plan: Plan, own: Weights, tape: Tape, settings: Mapping[str, Any]) -> Outcome:
    layout = plan.layout
    prepared = {
        site: strategy.prepare(states.Task(site, site.rule_with(settings), own[str(site.step.weights_key)]))
        for site, strategy in plan.choices
        if strategy.prepare and site.step.loops and all(axes is None for axes in site.step.weight_axes)
    }
    found = _Walk(plan, settings, prepared).over(layout.stages, own, tape, _Found())

    tasks, kept = {}, {}
    for site, strategy in plan.weights:
        uses = [
            Use(Call.over_loops(step, layout, tape, True), found.costates[step.key], step.weight_axes)
            for step in site.steps
            if step.key in found.costates
        ]
        if not uses:
            continue
        task = Task(site.rule_with(settings), own[str(site.step.weights_key)], uses, row_share(layout, site.step, tape))
        if strategy.next_kept:
            kept[site.name] = strategy.next_kept(replace(task, kept=tape[note(site.name, "kept")]))
            task = replace(task, kept=kept[site.name])
        elif strategy.sums_in_loop:
            task = replace(task, kept=found.pending[plan.sums[site.step.key]])
        tasks[site] = strategy, task

    directions: dict[str, PyTree] = {}
    for site, (direction, report) in zip(tasks, weights.solve_all(list(tasks.values())), strict=True):
        key = str(site.step.weights_key)
        directions[key] = jax.tree.map(jnp.add, directions[key], direction) if key in directions else direction
        found.record(site.name, report)
    return Outcome(directions, found.reports, found.costates, kept)
