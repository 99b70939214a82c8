"""Code that no spec describes: plugins and `Function` nodes. It is known by the computation that JAX traces from it,
which takes in the helpers that it calls and the values that it closes over, and leaves out its comments."""

import hashlib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from moreau_compile.graph.graph import Graph
from moreau_compile.graph.jaxpr_constants import list_constants
from moreau_compile.ops.function import Function
from moreau_compile.settings import Settings
from moreau_compile.solvers import SOLVERS


def holds_user_code(graph: Graph) -> bool:
    return _holds([graph.method, *(placed.declaration for placed in (*graph.placed.values(), *graph.terms.values()))])


def _holds(value: Any) -> bool:
    if isinstance(value, Settings):
        kinds = type(value), SOLVERS.get(getattr(value, "solver", ""), Settings)
        is_foreign = any(not kind.__module__.startswith("moreau_compile.") for kind in kinds)
        return is_foreign or isinstance(value, Function) or _holds(dict(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_holds, value))


def traced_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """Nothing is compiled or run."""
    traced = jax.jit(function).trace(*arguments)
    digest = hashlib.sha256(traced.lower().as_text().encode())
    # Newer releases of JAX leave large constants out of the text.
    for constant in list_constants(traced.jaxpr):
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()[:12]


def toolchain() -> str:
    """What else a trace depends on. Digests compare only under one toolchain."""
    releases = [f"{name} {version(name)}" for name in ("moreau-compile", "jax")]
    return ", ".join([*releases, jax.default_backend(), *["64-bit"] * jax.config.values["jax_enable_x64"]])
