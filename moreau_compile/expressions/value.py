"""The value of an expression, with the operation and the operands that it was computed from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from moreau_compile.expressions.syntax import FUNCTIONS, OPERATORS
from moreau_compile.masks.axes import Masks

REDUCTIONS = ("logsumexp", "max", "mean", "min", "norm", "sum")
PRODUCTS = ("dot", "matmul")
_ELEMENTWISE = {*FUNCTIONS, *OPERATORS.values()} - {
    *REDUCTIONS, *PRODUCTS, "concat", "cumsum", "diff", "softmax", "transpose",
}  # fmt: skip


def is_elementwise(operation: str, operand_count: int) -> bool:
    return operation in _ELEMENTWISE or (operation in ("max", "min") and operand_count == 2)


@dataclass(frozen=True, eq=False)
class Value:
    array: Any
    """An array with zeros in its padding, or a float for a constant."""
    masks: Masks = ()
    operation: str = ""
    """Empty for a name or a number."""
    operands: tuple[Value, ...] = ()
    function: Callable[..., Any] | None = None
    """Computes `array` from the operands' arrays."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "masks", self.masks or (None,) * len(self.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.array)

    @property
    def is_elementwise(self) -> bool:
        return is_elementwise(self.operation, len(self.operands))
