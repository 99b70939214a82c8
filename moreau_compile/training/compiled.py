"""A function that is compiled once, with the time that took kept apart from the time that it runs."""

import time
from collections.abc import Callable
from typing import Any

import jax

from moreau_compile.training.devices import Devices


class Compiled:
    """A call with other shapes or types is an error, never a silent second compile."""

    def __init__(self, function: Callable[..., Any], devices: Devices, donates_first: bool = False) -> None:
        placement: dict[str, Any] = {"in_shardings": devices.everywhere, "out_shardings": devices.everywhere}
        self.jitted = jax.jit(function, donate_argnums=(0,) * donates_first, **placement)
        self.executable: jax.stages.Compiled | None = None
        self.seconds = 0.0

    def compile(self, *arguments: Any) -> jax.stages.Compiled:
        if self.executable is None:
            start = time.perf_counter()
            self.executable = self.jitted.lower(*arguments).compile()
            self.seconds = time.perf_counter() - start
        return self.executable

    def __call__(self, *arguments: Any) -> Any:
        return self.compile(*arguments)(*arguments)
