"""The paper's three rules: the gradient, the Moreau gradient and the regularised inverse."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import jax
from pydantic import BeforeValidator, model_validator

from moreau_compile.errors import SpecError
from moreau_compile.rules.base import RULES, Block, Rule
from moreau_compile.rules.subproblem import Family, pose
from moreau_compile.settings import Count, Fraction, Positive, Settings, pick
from moreau_compile.solvers import LBFGS, SOLVERS, Problem, Report, minimise
from moreau_compile.solvers.gd import fixed_steps
from moreau_compile.structure import PyTree

DEFAULT_ITERATIONS = 100


@RULES.add("gbp")
class GBP(Rule):
    """Jᵀλ."""

    def solve(self, block: Block) -> tuple[PyTree, None]:
        return block.gradient(), None


def _read_solver(name: object) -> str:
    return pick(name, ("auto", "factored", *SOLVERS), "solver")


class Iteration(Settings):
    """How a subproblem with no closed form is minimised."""

    solver: Annotated[str, BeforeValidator(_read_solver)] = "auto"
    """`auto`, `gd`, `cg`, `newton`, `lbfgs`, a registered solver, or `factored` for `ibp` on states."""
    iterations: Count = DEFAULT_ITERATIONS
    tol: Fraction | None = None
    """On the gradient's norm relative to its norm at zero. By default 1e-5 in float32 and 1e-10 in float64."""
    step_size: Positive | None = None

    @model_validator(mode="after")
    def _settings_fit_the_solver(self) -> Self:
        if self.step_size is not None and self.solver != "gd":
            raise SpecError("step_size is a setting of gd alone", "add `solver: gd`, or remove it", "step_size")
        if self.solver == "factored" and not isinstance(self, IBP):
            raise SpecError("the factored solver is for ibp alone", "use `rule: ibp`, or another solver", "solver")
        return self

    @property
    def chooses_solver(self) -> bool:
        """Whether the choice is left to the planner, as it is where `factored` does not apply."""
        return self.solver in ("auto", "factored")

    @property
    def runs_to_convergence(self) -> bool:
        """False if `tol`, `step_size` or a lowered `iterations` asks for an approximate direction."""
        return self.tol is None and self.step_size is None and self.iterations >= DEFAULT_ITERATIONS

    def minimise(self, problem: Problem) -> tuple[jax.Array, Report]:
        if self.step_size is not None:
            return fixed_steps(problem, self.step_size, self.iterations, self.tol)
        return minimise(problem, SOLVERS.get(self.solver, LBFGS)(), self.iterations, self.tol)


class IterativeRule(Rule, Iteration):
    """A rule whose direction minimises a subproblem of the one family that `mbp` and `ibp` share."""

    @property
    def family(self) -> Family:
        raise NotImplementedError

    @property
    def convexity(self) -> Any:
        """The value of `Problem.convexity` for this rule's subproblems."""
        return self.family.ridge if self.runs_to_convergence else None

    def solve(self, block: Block) -> tuple[PyTree, Report]:
        subproblem = pose(block, self.family)
        position, report = self.minimise(replace(subproblem.problem, convexity=self.convexity))
        return subproblem.direction(position), report


@RULES.add("mbp")
class MBP(IterativeRule):
    """argmin_u λᵀΔ(σu)/σ + ‖u‖²/2, where Δ(y) = φ(z − y) − φ(z) and σ is `scale`."""

    traced: ClassVar[tuple[str, ...]] = ("scale",)
    scale: Positive = 1.0

    @property
    def family(self) -> Family:
        return Family(inverts=False, scale=self.scale)


@RULES.add("ibp")
class IBP(IterativeRule):
    """argmin_y ‖Δ(y) + λ‖²/2 + γ‖y‖²/2, where Δ(y) = φ(z − y) − φ(z) and γ is `damping`."""

    traced: ClassVar[tuple[str, ...]] = ("damping", "epsilon")
    damping: Positive = 0.5
    epsilon: Positive = 0.1
    """The damping of the activation's inverse under `solver: factored`."""
    refresh: Count | None = None
    """On the weights of a dense or conv node with no activation inside: keep the inverse for this many steps."""

    @property
    def family(self) -> Family:
        return Family(inverts=True, ridge=self.damping)
