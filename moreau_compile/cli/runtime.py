"""JAX's global settings. The command line owns its process, so it may change them; the library never does."""

from contextlib import suppress

import jax

from moreau_compile.graph.graph import Graph

MOST_CPU_DEVICES = 256


def use_precision(graph: Graph) -> None:
    if graph.method.dtype == "float64":
        jax.config.update("jax_enable_x64", True)


def use_cpu_devices(count: int) -> None:
    """Let the CPU stand as `count` devices. Once JAX has started it is too late, and the run will say so."""
    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(count, MOST_CPU_DEVICES))
