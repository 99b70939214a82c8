"""A row of the planner's tables: when a way of computing a rule applies, why, and what it costs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax

from moreau_compile.compiler.sites import Site
from moreau_compile.rules import GBP, IBP, MBP, IterativeRule
from moreau_compile.rules.activated import gram_pays
from moreau_compile.solvers import Report
from moreau_compile.structure import PyTree

Answer = tuple[PyTree, Report | None]


@dataclass(frozen=True)
class Strategy:
    name: str | Callable[[Site], str]
    reason: str
    applies: Callable[[Site], Any]
    solve: Callable[[Any], Answer]
    cost: Callable[[Site], float] = lambda site: 1.0
    """Operations relative to `gbp` on the same block; for an iteration, at its cap."""
    iterates: bool = False
    shortcut: bool = True
    """It is off under `shortcuts=False`."""
    prepare: Callable[[Any], PyTree] | None = None
    """Work that depends on the weights alone, and so is done once for a loop that shares them."""
    sums_in_loop: bool = False
    """The reverse walk adds up Jᵀλ step by step, and the task's `kept` is that sum."""
    solve_alike: Callable[[list[Any]], list[Answer]] | None = None
    """`solve` for several layers of one shape at once."""
    first_kept: Callable[[Site], PyTree] | None = None
    next_kept: Callable[[Any], PyTree] | None = None
    """What it keeps among the buffers: before the first step, and as updated before each solve."""

    @property
    def is_gradient(self) -> bool:
        """Whether the direction is Jᵀλ, which is linear in the co-state and a sum over examples."""
        return self.name == "gradient"

    def use_precision(self) -> AbstractContextManager[Any]:
        """Return the context to trace `solve` in. Accelerators round products by default, which a solve amplifies."""
        return nullcontext() if self.is_gradient else jax.default_matmul_precision("highest")

    def name_at(self, site: Site) -> str:
        return self.name if isinstance(self.name, str) else self.name(site)


def is_gbp(site: Site) -> bool:
    return type(site.rule) is GBP


def is_auto(site: Site, *rules: type[IterativeRule]) -> bool:
    """Whether the site has one of these rules with the choice of solver left to the planner."""
    return type(site.rule) in (rules or (MBP, IBP)) and getattr(site.rule, "chooses_solver", False)


def solver_name(site: Site) -> str:
    return "lbfgs" if getattr(site.rule, "chooses_solver", False) else getattr(site.rule, "solver", site.rule.label)


def activated_name(site: Site) -> str:
    return "cg" if is_auto(site) else solver_name(site)


def activated_cost(site: Site, side: int, other: int, vectors: int) -> float:
    """Of iterating on vectors of length `side`, with a matrix whose other side is `other`."""
    iterations = getattr(site.rule, "iterations", 0)
    if gram_pays(side, other, vectors, iterations):
        return 1 + side / vectors + iterations * side / other
    return 1 + 2 * iterations


def iteration_cost(products: float) -> Callable[[Site], float]:
    """The cost of an iteration that takes this many products the size of `gbp`'s."""
    return lambda site: 1 + products * getattr(site.rule, "iterations", 0)


def generic_cost(site: Site) -> float:
    # Each iteration is a forward and a reverse pass. `ibp` also takes a slope at the midpoint.
    return iteration_cost(4 if isinstance(site.rule, IBP) else 2)(site)


def ridge_cost(rows: int, columns: int, targets: int) -> float:
    """A Gram matrix, its inverse and one more product on the smaller side, relative to designᵀ·targets."""
    side, other = sorted((rows, columns))
    return 1 + side**2 * (other + 2 * side + min(other, targets)) / (rows * columns * targets)
