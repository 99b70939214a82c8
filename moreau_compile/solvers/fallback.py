"""A conditional between a fast solve and an expensive fallback, which stays a conditional under `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.structure import PyTree


def solve_with_fallback(is_accurate: jax.Array, solve: Callable[[], PyTree], fallback: Callable[[], PyTree]) -> PyTree:
    """Return `solve()` if `is_accurate`, and otherwise `fallback()`.

    Under `vmap`, `jax.lax.cond` would run both branches and truncate the fallback's float64 products to float32.
    Here the fallback is never vectorized: it runs sequentially, for those batch elements that need it.

    Args:
        is_accurate: A boolean scalar.
        solve: The fast branch.
        fallback: The slow branch, with results of the same types. It may use `jax.enable_x64`.
    """
    # `custom_vmap` cannot batch closed-over values, so each branch becomes a jaxpr with explicit constants.
    fast, result_types = jax.make_jaxpr(solve, return_shape=True)()
    slow = jax.make_jaxpr(fallback)()
    run_fast = partial(jax.core.eval_jaxpr, fast.jaxpr)

    @jax.custom_batching.custom_vmap
    def run_branch(is_accurate: jax.Array, fast_consts: list[Any], slow_consts: list[Any]) -> list[jax.Array]:
        run_slow = jax.enable_x64(True)(partial(jax.core.eval_jaxpr, slow.jaxpr, slow_consts))
        return jax.lax.cond(is_accurate, partial(run_fast, fast_consts), run_slow)

    @run_branch.def_vmap
    def run_batch(batch_size: int, is_batched: list[Any], *operands: Any) -> tuple[list[jax.Array], list[bool]]:
        def run_element(index: jax.Array) -> list[jax.Array]:
            return run_branch(*jax.tree.map(lambda x, mapped: x[index] if mapped else x, [*operands], is_batched))

        in_axes = [0 if mapped else None for mapped in is_batched[1]]
        results = solve_with_fallback(
            jnp.all(operands[0]),
            lambda: jax.vmap(run_fast, (in_axes,), axis_size=batch_size)(operands[1]),
            lambda: jax.lax.map(run_element, jnp.arange(batch_size)),
        )
        return results, [True] * len(results)

    return jax.tree.unflatten(jax.tree.structure(result_types), run_branch(is_accurate, [*fast.consts], [*slow.consts]))
