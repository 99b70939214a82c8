"""How the learning rate changes over a run. Every number in it is traced, the run's length too."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import jax.numpy as jnp
from pydantic import BeforeValidator, model_validator

from moreau_compile.errors import SpecError
from moreau_compile.settings import Fraction, Natural, NonNegative, Settings, as_tuple, choice, non_negative


class Schedule(Settings):
    """A rate that goes from `start` to `end` over the run. In a spec a constant rate is just a number."""

    schedule: Annotated[str, choice("constant", "linear", "cosine", "exponential", "step")]
    start: NonNegative
    end: NonNegative | None = None
    """By default 0 for `linear` and `cosine`. `exponential` and `step` need one above 0."""
    warmup: Natural = 0
    """Steps at the beginning over which the rate is raised linearly."""
    at: Annotated[tuple[Fraction, ...], BeforeValidator(as_tuple)] = (0.5, 0.75)
    """For `step`: the fractions of the run at which the rate falls, each time by the same factor."""

    @model_validator(mode="after")
    def _has_its_ends(self) -> Self:
        if self.schedule in ("exponential", "step") and not (self.start and self.end and self.at):
            raise SpecError(f"a {self.schedule} schedule falls by a factor", "give a `start` and an `end` above 0")
        if self.schedule == "constant" and self.end is not None:
            raise SpecError("a constant schedule has no end", "remove it, or use `schedule: linear`", "end")
        return self

    @classmethod
    def read(cls, entry: Any) -> Self:
        if isinstance(entry, Mapping | cls):
            return super().read(entry)
        return cls(schedule="constant", start=non_negative(entry))

    def written(self) -> Any:
        return self.start if self.schedule == "constant" and not self.warmup else super().written()

    @property
    def numbers(self) -> dict[str, float]:
        return {"start": self.start, "end": self.end or 0.0, "warmup": float(self.warmup)}

    @property
    def form(self) -> Any:
        """All that `rate` depends on besides `numbers`. A constant rate with no warmup costs a step nothing."""
        return self.schedule, self.at, self.warmup > 0

    def rate(self, numbers: Mapping[str, Any], step: Any, steps: Any, xp: Any = jnp) -> Any:
        """Return the rate at index `step`, from 0, in a run of `steps`, computed with the array module `xp`."""
        start, end, warmup = numbers["start"], numbers["end"], numbers["warmup"]
        progress = xp.clip((step - warmup) / xp.maximum(steps - warmup, 1), 0, 1)
        match self.schedule:
            case "constant":
                rate = start
            case "linear":
                rate = start + (end - start) * progress
            case "cosine":
                rate = end + (start - end) * (1 + xp.cos(xp.pi * progress)) / 2
            case "exponential":
                rate = start * (end / start) ** progress
            case _:
                rate = start * (end / start) ** (sum(progress >= point for point in self.at) / len(self.at))
        return rate * xp.minimum((step + 1) / (warmup + 1), 1) if self.warmup else rate
