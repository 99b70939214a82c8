"""Small array helpers that every layer uses."""

from functools import reduce

import jax
import jax.numpy as jnp

from moreau_compile.structure import PyTree


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product at full precision. Accelerators round to fewer bits by default, which spoils a solve."""
    return jnp.matmul(left, right, precision="highest")


def inner(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.sum(left * right)


def divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """The quotient, or zero where the denominator is zero."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def largest(tree: PyTree) -> jax.Array:
    """The largest magnitude among all leaves."""
    return reduce(jnp.maximum, [jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree)])


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm over all leaves, scaled so that the squares of tiny entries do not underflow."""
    unit = largest(tree)
    return unit * jnp.sqrt(sum(jnp.sum(divide(leaf, unit) ** 2) for leaf in jax.tree.leaves(tree)))


def lead(factor: jax.Array, array: jax.Array) -> jax.Array:
    """`factor` with trailing axes added, so that it broadcasts against the leading axes of `array`."""
    return jnp.reshape(factor, jnp.shape(factor) + (1,) * (array.ndim - jnp.ndim(factor)))


def keep(mask: jax.Array | None, array: jax.Array) -> jax.Array:
    """`array`, with zeros where the mask over its leading axes is false."""
    return array if mask is None else jnp.where(lead(mask, array), array, jnp.zeros((), array.dtype))


def select(condition: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), chosen, otherwise)


def get_varying_axes(tree: PyTree) -> frozenset[str]:
    """Return the mesh axes of an enclosing `jax.shard_map` along which some leaf of `tree` differs."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def cast_to_varying(tree: PyTree, axes: frozenset[str]) -> PyTree:
    """Return `tree` with each leaf typed as varying along `axes`. The transpose of this cast sums over them."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = axes - get_varying_axes(leaf)
        return jax.lax.pcast(leaf, tuple(sorted(missing)), to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """The leaves by their dotted paths, such as `hidden.kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
