"""The settings of a whole graph: its precision, its default rules, α and the oracle."""

import keyword
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from moreau_compile.errors import Faults, SpecError
from moreau_compile.graph.node import Rules, dtype_name
from moreau_compile.rules.builtin import Iteration
from moreau_compile.settings import (
    Count,
    Fraction,
    Named,
    Registry,
    Settings,
    as_mapping,
    choice,
    described,
    non_negative,
    read_numbers,
    using_constants,
)

ORACLES: Registry[Oracle] = Registry("oracle", "name")


class Oracle(Named):
    registry: ClassVar[Registry[Oracle]] = ORACLES


@ORACLES.add("backprop")
class Backprop(Oracle):
    """The backward pass with each node's own rules."""


@ORACLES.add("direct")
class Direct(Oracle, Iteration):
    """A solver on αF(w − y) + ‖y‖²/2, with the whole graph as a black box."""


@ORACLES.add("dual")
class Dual(Oracle):
    """Gauss–Newton iterations on the same subproblem, which is the paper's exact chain rule."""

    iterations: Count = 1
    tol: Fraction | None = None
    linear_solver: Annotated[str, choice("auto", "dense", "riccati", "cg")] = "auto"


def _read_alpha(entry: Any) -> float | str:
    return "auto" if isinstance(entry, str) and entry.strip().lower() == "auto" else non_negative(entry)


def read_constants(entry: Any, constants: dict[str, Any]) -> dict[str, Any]:
    """Enter numbers, or lists of them, into `constants`. Each may name those before it."""
    faults = Faults()
    with using_constants(constants):
        for name, value in as_mapping({} if entry is None else entry).items():
            with faults.catch(name):
                if not name.isidentifier() or keyword.iskeyword(name):
                    raise SpecError(f"an expression cannot name '{name}'", "use letters, digits and _, and no keyword")
                constants[name] = read_numbers(value)
    faults.raise_any()
    return constants


class Method(Settings):
    name: str = "model"
    dtype: Annotated[str, choice("float32", "float64"), BeforeValidator(dtype_name)] = "float32"
    constants: Annotated[dict[str, Any], BeforeValidator(lambda entry: read_constants(entry, {}))] = {}  # noqa: RUF012
    """Numbers, or lists of them, that expressions and numeric settings can name."""
    rules: Rules = Rules()
    """The defaults for the nodes. Each is `gbp` if left out."""
    alpha: Annotated[
        float | Literal["auto"], BeforeValidator(described(_read_alpha, "a number that is at least 0", ["auto"]))
    ] = 1.0
    oracle: Annotated[Oracle, BeforeValidator(ORACLES.read)] = Backprop()
