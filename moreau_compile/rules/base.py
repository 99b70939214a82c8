"""What a rule is: a map from a function, a point and a co-state to a direction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from pydantic import BeforeValidator

from moreau_compile.settings import Named, Registry
from moreau_compile.solvers import Report
from moreau_compile.structure import PyTree


@dataclass(frozen=True)
class Block:
    """The arguments of BP(φ)(z, λ): one example's states, or a node's weights with all of their uses."""

    function: Callable[[PyTree], PyTree]
    point: PyTree
    costate: PyTree
    shares: PyTree = None
    """How much each entry of the output counts, such as 1/m in a batch mean. None counts each once."""

    def weighted(self, output: PyTree) -> PyTree:
        return output if self.shares is None else jax.tree.map(jnp.multiply, self.shares, output)

    def precise(self) -> Block:
        """The block with its products at full precision. Accelerators round them, which spoils a solve."""

        def function(at: PyTree) -> PyTree:
            with jax.default_matmul_precision("highest"):
                return self.function(at)

        return replace(self, function=function)

    def gradient(self, at: PyTree = None) -> PyTree:
        """Jᵀλ, with J taken at the block's point or else at `at`."""
        _, pull_back = jax.vjp(self.function, self.point if at is None else at)
        return pull_back(self.weighted(self.costate))[0]


RULES: Registry[Rule] = Registry("rule", "rule")


class Rule(Named):
    """Subclass this with settings as fields, implement `solve`, and name it with `mc.register`."""

    registry: ClassVar[Registry[Rule]] = RULES
    traced: ClassVar[tuple[str, ...]] = ()
    """The settings that may change from call to call without a new compile."""

    renormalize: bool = False
    """On states: rescale each example's outgoing co-state to the norm of its incoming one."""

    def solve(self, block: Block) -> tuple[PyTree, Report | None]:
        """The direction, shaped like `block.point`, and a report if it was found by iteration."""
        raise NotImplementedError


AnyRule = Annotated[Rule, BeforeValidator(RULES.read)]
