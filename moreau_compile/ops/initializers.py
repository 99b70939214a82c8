"""How weights start, and the weights that a spec declares itself."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from pydantic import BeforeValidator, model_validator

from moreau_compile.errors import SpecError, suggest
from moreau_compile.settings import Numbers, Settings, Shape, as_tuple, choice, plain, read_number

_SCALED_BY_FAN = [f"{author}_{law}" for author in ("lecun", "he", "glorot") for law in ("normal", "uniform")]
_DRAWS: dict[str, Callable[..., jax.Array]] = {
    "zeros": initializers.zeros,
    "ones": initializers.ones,
    "normal": jax.random.normal,
    "uniform": lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -1, 1),
    "orthogonal": initializers.orthogonal(),
    "identity": lambda key, shape, dtype: jnp.eye(math.prod(shape[:-1]), shape[-1], dtype=dtype).reshape(shape),
    **{name: getattr(initializers, name)() for name in _SCALED_BY_FAN},
}


class Init(Settings):
    """A named distribution times `scale`. In a spec it is a name, a mapping, a number or a list of numbers."""

    name: Annotated[str, choice(*_DRAWS)] = "ones"
    scale: Numbers = 1.0

    @classmethod
    def read(cls, entry: Any) -> Self:
        if isinstance(entry, Mapping | cls):
            return super().read(entry)
        if isinstance(entry, str) and entry.strip().lower() in _DRAWS:
            return cls(name=entry)
        try:
            return cls(scale=entry)
        except SpecError as error:
            if isinstance(entry, str) and entry.isidentifier():
                raise SpecError(f"unknown initialiser '{entry}'", suggest(entry, _DRAWS)) from None
            raise SpecError(error.faults[0].cause.removeprefix("scale: "), error.faults[0].remedy) from None

    def written(self) -> Any:
        if self.name == "ones":
            return plain(self.scale)
        return self.name if self.scale == 1 else super().written()

    def draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        given = np.shape(self.scale)
        if given != shape[len(shape) - len(given) :]:
            raise SpecError(f"init has shape {given} but the weight has shape {shape}", "give one number, or all")
        as_matrix = (1,) * (2 - len(shape)) + shape
        return _DRAWS[self.name](key, as_matrix, dtype).reshape(shape) * jnp.asarray(self.scale, dtype)


AnyInit = Annotated[Init, BeforeValidator(Init.read)]


def _read_bounds(entry: Any) -> tuple[float, ...] | None:
    if entry is None:
        return None
    bounds = tuple(float(read_number(side)) for side in as_tuple(entry))
    if len(bounds) != 2 or not bounds[0] <= bounds[1] or bounds[0] == math.inf or bounds[1] == -math.inf:
        raise SpecError(f"{list(bounds)} is not an interval", "write [low, high]; either may be -inf or inf")
    return bounds


class Weight(Settings):
    """A weight of an `expr` or an `ode`."""

    shape: Shape = ()
    init: AnyInit = Init(name="zeros")
    bounds: Annotated[tuple[float, float] | None, BeforeValidator(_read_bounds)] = None

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, entry: Any) -> Any:
        return {} if entry is None else entry

    def draw(self, key: jax.Array, dtype: Any, leading: tuple[int, ...] = ()) -> jax.Array:
        value = self.init.draw(key, leading + self.shape, dtype)
        return value if self.bounds is None else jnp.clip(value, *self.bounds)


def bounds_of(weights: Mapping[str, Weight]) -> dict[str, tuple[float, float]]:
    return {name: weight.bounds for name, weight in weights.items() if weight.bounds}
