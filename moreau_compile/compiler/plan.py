"""The third pass: a strategy for every site. `explain` prints this plan and the backward pass follows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moreau_compile.compiler.layout import Layout, note
from moreau_compile.compiler.sites import Site, active_values, states_sites, weights_sites
from moreau_compile.compiler.states import STATES
from moreau_compile.compiler.strategy import Strategy
from moreau_compile.compiler.weights import WEIGHTS
from moreau_compile.rules import IterativeRule


class Choice(NamedTuple):
    site: Site
    strategy: Strategy


@dataclass(frozen=True)
class Plan:
    layout: Layout
    batch_size: int
    active: set[str]
    """The values that get a co-state."""
    states: dict[str, list[Choice]]
    """By the key of the step."""
    weights: list[Choice]

    @cached_property
    def sums(self) -> dict[str, str]:
        """For each step whose weights' gradient is summed in its loop, the key of that sum."""
        return {site.step.key: note(site.name, "sum") for site, strategy in self.weights if strategy.sums_in_loop}

    @property
    def choices(self) -> list[Choice]:
        return [*(choice for choices in self.states.values() for choice in choices), *self.weights]

    @property
    def converging_sites(self) -> set[str]:
        """The names of the sites whose solver is meant to converge, so that a large residual is a failure."""
        return {
            site.name
            for site, strategy in self.choices
            if isinstance(site.rule, IterativeRule) and (site.rule.runs_to_convergence or not strategy.iterates)
        }


def make_plan(layout: Layout, batch_size: int, shortcuts: bool) -> Plan:
    def choose(site: Site, table: Sequence[Strategy]) -> Choice:
        return Choice(site, next(row for row in table if (shortcuts or not row.shortcut) and row.applies(site)))

    active, late = active_values(layout)
    states = {
        step.key: [choose(site, STATES) for site in states_sites(step, active, late, batch_size)]
        for step in layout.steps
    }
    weights = [choose(site, WEIGHTS) for site in weights_sites(layout, batch_size)]
    return Plan(layout, batch_size, active, states, weights)
