"""A new rule: the extragradient. Run this file, or pass it to the command line with `--plugin`."""

from pathlib import Path
from typing import Any

import jax

import moreau_compile as mc


@mc.register("extragradient")
class Extragradient(mc.Rule):
    """Jᵀλ, with J taken at the point that a gradient step of length `reach` leads to."""

    traced = ("reach",)  # new values need no new compile
    reach: float = 1.0

    def solve(self, block: mc.Block) -> tuple[Any, None]:
        ahead = jax.tree.map(lambda point, slope: point - self.reach * slope, block.point, block.gradient())
        return block.gradient(at=ahead), None


if __name__ == "__main__":
    overrides = {"nodes.relu.rules.states": {"rule": "extragradient", "reach": 0.5}}
    run = mc.run(Path(__file__).parent.parent / "specs/digits.yaml", overrides, report=False)
    print(f"test accuracy {run.summary['test_accuracy']:.1%}, saved in {run.folder}")
