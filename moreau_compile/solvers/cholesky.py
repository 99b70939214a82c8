"""The inverse of a Cholesky factor, from matrix products alone.

LAPACK is as quick by itself, but its worker threads spin for tens of milliseconds after each call and take
cores from the products that follow.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from moreau_compile.arrays import matmul

BLOCK = 24


def inverse_factor(matrix: jax.Array) -> jax.Array:
    """The lower-triangular R for which RᵀR is the inverse of `matrix`; NaN if that is not positive definite."""
    size = len(matrix)
    if size <= BLOCK:
        return _eliminate(matrix, 1, jax.lax.rsqrt)
    blocks = -(-size // BLOCK)
    width = -(-size // blocks)
    padded = jnp.eye(blocks * width, dtype=matrix.dtype).at[:size, :size].set(matrix)
    return _eliminate(padded, width, inverse_factor)[:size, :size]


def _eliminate(matrix: jax.Array, width: int, invert_pivot: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Row-reduce [matrix | I] in place: each block of columns is free for R once its pivot is used."""
    block_of = jnp.arange(len(matrix)) // width
    identity = jnp.eye(width, dtype=matrix.dtype)
    product = jnp.multiply if width == 1 else matmul

    def reduce(block: jax.Array, work: jax.Array) -> jax.Array:
        first = block * width
        rows = jax.lax.dynamic_slice_in_dim(work, first, width)
        pivot = invert_pivot(jax.lax.dynamic_slice_in_dim(rows, first, width, axis=1))
        rows = product(pivot, jax.lax.dynamic_update_slice_in_dim(rows, identity, first, axis=1))
        work = jnp.where(block_of == block, 0, work) - product(jnp.where(block_of > block, rows, 0).T, rows)
        return jax.lax.dynamic_update_slice_in_dim(work, jnp.where(block_of <= block, rows, 0), first, axis=0)

    return jax.lax.fori_loop(0, len(matrix) // width, reduce, matrix)
