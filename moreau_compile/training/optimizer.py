"""A spec's `optimizer` section: any optax optimizer, with a schedule, clipping and weight decay."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import optax
from pydantic import BeforeValidator, ConfigDict, model_validator

from moreau_compile.arrays import divide, largest
from moreau_compile.errors import Faults, SpecError, first_line, suggest
from moreau_compile.settings import NonNegative, Positive, Settings, non_negative, pick, ranged, read_number
from moreau_compile.structure import PyTree
from moreau_compile.training.schedule import Schedule

_NEEDS_OBJECTIVE_VALUE = "computes its step size from the objective's value and a true gradient, not from a direction"
_EVALUATES_AVERAGE = "trains one set of weights and evaluates another, and a run keeps only one set"
_UNSUPPORTED = {
    "lbfgs": "needs a line search on a true gradient, which a direction is not",
    "dpsgd": "needs a gradient for each example, and a direction belongs to the whole batch",
    "sophia": "needs the objective as a function, to estimate its Hessian",
    **dict.fromkeys(("polyak_sgd", "momo", "momo_adam"), _NEEDS_OBJECTIVE_VALUE),
    **dict.fromkeys(("schedule_free_adamw", "schedule_free_sgd"), _EVALUATES_AVERAGE),
}
_DECAY_RATES = ("momentum", "b1", "b2", "b3", "beta", "betas", "beta3", "decay", "rho", "adam_b1", "adam_b2")
_SIGNED_ARGUMENTS = ("ns_coeffs", "alpha", "beta", "optimism")
_read_decay_rate = ranged("a number that is at least 0 and less than 1", lambda x: 0 <= x < 1)
_read_finite = ranged("a finite number", lambda _: True)


@cache
def list_optimizers() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Return the supported optimizers of optax and optax.contrib by name. Each takes `learning_rate` first."""
    return {
        name: function
        for module in (optax.contrib, optax)
        for name, function in inspect.getmembers(module, lambda f: inspect.isfunction(f) or isinstance(f, partial))
        if name not in _UNSUPPORTED
        and not name.startswith(("scale_by", "_"))
        and next(iter(inspect.signature(function).parameters), "") == "learning_rate"
    }


def _read_name(entry: Any) -> str:
    if reason := _UNSUPPORTED.get(str(entry).strip().lower()):
        raise SpecError(f"{entry} {reason}", "use another optimizer, such as adamw, or `oracle: direct`")
    return pick(entry, list_optimizers(), "optimizer")


def _read_argument(key: str, entry: Any, parameter: inspect.Parameter) -> Any:
    """Read the value `entry` of an optax function's `parameter`, with the type of its default or annotation."""
    if isinstance(entry, list | tuple):
        return tuple(_read_argument(key, item, parameter) for item in entry)
    word = str(entry).strip().lower()
    if isinstance(parameter.default, bool) or isinstance(entry, bool):
        return pick(word, ("true", "false", "yes", "no", "on", "off"), "value") in ("true", "yes", "on")
    if entry is None or isinstance(parameter.default, str) or "dtype" in key:
        return entry
    if key in _DECAY_RATES and parameter.default != 1:
        return _read_decay_rate(entry)
    value = _read_finite(entry) if key in _SIGNED_ARGUMENTS else non_negative(entry)
    is_integer = isinstance(parameter.default, int) or "int" in str(parameter.annotation)
    return int(read_number(entry)) if value.is_integer() and is_integer else value


def _clip_by_global_norm(max_norm: jax.Array) -> optax.GradientTransformation:
    """Like `optax.clip_by_global_norm`, whose squared norm overflows for float32 entries above 1e19."""

    def clip_directions(directions: PyTree, _: PyTree) -> PyTree:
        max_entry = largest(directions)
        normalized = jax.tree.map(lambda leaf: divide(leaf, max_entry), directions)
        limit = max_norm / jnp.maximum(optax.tree.norm(normalized), 1)
        return optax.tree.where(max_entry <= limit, directions, optax.tree.scale(limit, normalized))

    return optax.stateless(clip_directions)


class Optimizer(Settings):
    """`name` is an optimizer of optax or optax.contrib. Keys not listed here are its own arguments."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, BeforeValidator(_read_name)] = "sgd"
    learning_rate: Annotated[Schedule | None, BeforeValidator(lambda e: e if e is None else Schedule.read(e))] = None
    """A number or a schedule. By default 1 for `sgd`, and otherwise optax's default where it has one."""
    clip_norm: Positive | None = None
    """The directions are scaled down together so that their norm is at most this."""
    weight_decay: NonNegative | None = None
    """The optimizer's own, if it has one. Otherwise this times the weights is added to the directions."""

    @classmethod
    def read(cls, entry: Any) -> Self:
        return super().read({"name": entry} if isinstance(entry, str) else entry)

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(list_optimizers()[self.name]).parameters

    @model_validator(mode="after")
    def _optax_accepts_it(self) -> Self:
        faults, extra = Faults(), self.model_extra or {}
        for key, entry in extra.items():
            with faults.catch(key):
                if key not in self.parameters:
                    raise SpecError(f"unknown key '{key}'", suggest(key, [*self.parameters, *Optimizer.model_fields]))
                with faults.catch(key, about=key):
                    extra[key] = _read_argument(key, entry, self.parameters[key])
        faults.raise_any()
        if self.weight_decay is not None and "weight_decay_rate" in extra:
            raise SpecError("weight_decay and weight_decay_rate are one setting", "keep one of them", "weight_decay")
        try:
            self._try(self._numbers(()))
        except SpecError:
            raise
        except (TypeError, ValueError, AssertionError) as error:
            raise SpecError(
                f"optax.{self.name} refuses this: {first_line(error)}", "see its arguments in optax"
            ) from None
        return self

    @property
    def schedule(self) -> Schedule:
        default = 1.0 if self.name == "sgd" else self.parameters["learning_rate"].default
        if self.learning_rate is None and not isinstance(default, int | float):
            raise SpecError(f"{self.name} has no default learning_rate", "add one, such as 1e-3")
        return self.learning_rate or Schedule.read(default)

    @property
    def arguments(self) -> dict[str, Any]:
        given = {"clip_norm": self.clip_norm, "weight_decay": self.weight_decay}
        return {key: value for key, value in given.items() if value is not None} | (self.model_extra or {})

    def _numbers(self, traced: Any) -> dict[str, Any]:
        return {"learning_rate": self.schedule.numbers} | {key: self.arguments[key] for key in traced}

    @cached_property
    def numbers(self) -> dict[str, Any]:
        """The values that may change without a new compile."""
        everything = self._numbers([key for key, value in self.arguments.items() if isinstance(value, float)])
        # A few optimizers branch on an argument in Python.
        with suppress(TypeError):
            self._try(everything)
            return everything
        return self._numbers(())

    def _try(self, numbers: Mapping[str, Any]) -> None:
        def one_step(numbers: Mapping[str, Any], weights: jax.Array) -> Any:
            transformation = self.at_step(numbers, 0, 1, weights.dtype)
            return transformation.update(weights, transformation.init(weights), weights)

        jax.eval_shape(one_step, numbers, jax.ShapeDtypeStruct((2, 2), "float32"))

    def validate_schedule(self) -> None:
        """Refuse a schedule that the optimizer would ignore. Reading does not, so that saved runs still open."""
        if self.name == "rprop" and (self.schedule.schedule != "constant" or self.schedule.warmup):
            cause = "rprop uses learning_rate only as its initial step size, so it would ignore a schedule or a warmup"
            raise SpecError(cause, "give learning_rate as one number", "optimizer", "learning_rate")

    def at_step(
        self, numbers: Mapping[str, Any], step: Any, steps: Any, dtype: Any, muon_axes: PyTree = None
    ) -> optax.GradientTransformation:
        """Return the transformation for one step. Its state has the same structure at every step.

        Args:
            numbers: The values of `self.numbers`, which may be traced.
            step: The index of the step, from 0.
            steps: The length of the run, which the schedule spans.
            dtype: The dtype of the weights.
            muon_axes: For `muon`, the matrix axes of each weight that it orthogonalises, and None for the others.
        """
        schedule = numbers["learning_rate"]
        traced = {**numbers, "learning_rate": self.schedule.rate(schedule, step, steps)}
        arguments = self.arguments | {key: jnp.asarray(value, dtype) for key, value in traced.items()}
        stages = [_clip_by_global_norm(arguments.pop("clip_norm"))] if self.clip_norm else []
        if "weight_decay" in arguments and "weight_decay" not in self.parameters:
            weight_decay = arguments.pop("weight_decay")
            if "weight_decay_rate" in self.parameters:
                # The stage stays, because checkpoints name the optimizer's state by its index in the chain.
                arguments["weight_decay_rate"], weight_decay = weight_decay, 0.0
            stages.append(optax.add_decayed_weights(weight_decay))
        if self.name == "muon":
            arguments["muon_weight_dimension_numbers"] = None if muon_axes is None else lambda _: muon_axes
            if arguments.get("adam_learning_rate") is not None:
                peak_rate = jnp.maximum(schedule["start"], schedule["end"]).astype(dtype)
                fraction = jnp.where(peak_rate > 0, divide(arguments["learning_rate"], peak_rate), 1)
                arguments["adam_learning_rate"] *= fraction
        return optax.chain(*stages, list_optimizers()[self.name](**arguments))
