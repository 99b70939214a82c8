"""The cross-entropies of logits, and their Moreau gradients as scalar equations."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from moreau_compile.arrays import keep, lead
from moreau_compile.masks.axes import Masks, fill_padding
from moreau_compile.ops.base import OPS, Context, Inputs
from moreau_compile.ops.losses import Loss, aligned, one_hot
from moreau_compile.solvers.scalar import bracketed_newton, wright_omega
from moreau_compile.structure import PyTree


def _at_target(targets: jax.Array, scores: jax.Array) -> jax.Array:
    """Each row's score at its label. Another class may be ruled out with a logit of −∞."""
    return jnp.sum(targets * jnp.where(targets == 0, 0, scores), axis=-1)


@OPS.add("cross_entropy")
class CrossEntropy(Loss):
    """Of logits and integer labels, averaged over a sequence's unmasked positions."""

    classifies: ClassVar[bool] = True

    def check(self, context: Context) -> None:
        labels = context.types[1]
        context.require(labels.kind == "int", "integer labels", "declare the target with `dtype: int`")
        several = bool(context.shape) and context.shape[-1] > 1
        context.require(several, "one logit for each of two or more classes", "use binary_cross_entropy for one logit")
        remedy = "change the last node's shape or the target's"
        context.require(aligned(context.shape[:-1], labels.shape), "one label for each row of logits", remedy)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return super().propagate_masks(weights, context)[:-1]

    def _prepare_inputs(self, inputs: Inputs, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the logits with −∞ for padded classes, the one-hot labels, and each position's weight in the mean."""
        logits, labels = inputs
        if (is_class := context.counted_entries) is not None:
            logits = jnp.where(is_class, logits, -jnp.inf)
        is_valid = fill_padding(jnp.ones(logits.shape[:-1], logits.dtype), context.masks[:-1], context.mask_arrays)
        # A padded position is labeled with a class that is not ruled out, so that its loss is finite.
        labels = jnp.where(is_valid, labels.reshape(is_valid.shape), 0 if is_class is None else is_class.argmax())
        return logits, one_hot(labels, logits), is_valid / jnp.maximum(is_valid.sum(), 1)

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        logits, targets, shares = self._prepare_inputs(inputs, context)
        return -shares * _at_target(targets, jax.nn.log_softmax(logits))

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        """Off the target y_j = ω(x_j − x_target + c); on it y = −s, with s = Σy_j; and s + e^(c+s) = α."""
        logits, targets, shares = self._prepare_inputs(inputs, context)
        alpha = costate * shares
        log_alpha = jnp.log(jnp.where(alpha == 0, 1, alpha))
        gaps = jnp.where(targets == 1, -jnp.inf, logits - _at_target(targets, logits)[..., None])

        # The unknown is c − log α − 1. It stays below −1, so a relative tolerance on it is never too strict.
        def off_target(level: jax.Array) -> jax.Array:
            return wright_omega(gaps + lead(log_alpha + level + 1, gaps))

        # In logarithms the equation is nearly linear.
        def equation(level: jax.Array) -> tuple[jax.Array, jax.Array]:
            moves = off_target(level)
            total, rate = moves.sum(-1), (moves / (1 + moves)).sum(-1)
            exponent = log_alpha + level + 1 + total
            log_sum = jnp.logaddexp(jnp.log(total), exponent)
            return log_sum - log_alpha, rate * jnp.exp(-log_sum) + (1 + rate) * jnp.exp(exponent - log_sum)

        as_gradient = -1 - jax.nn.softplus(jax.nn.logsumexp(gaps, axis=-1))
        level, _ = bracketed_newton(equation, as_gradient - 1 - alpha, -jnp.ones_like(alpha), as_gradient)
        moves = keep(alpha != 0, off_target(level))
        return moves - targets * moves.sum(-1, keepdims=True)

    def correct(self, inputs: Inputs) -> jax.Array:
        logits, labels = inputs
        return logits.argmax(-1) == labels.reshape(logits.shape[:-1])


@OPS.add("binary_cross_entropy")
class BinaryCrossEntropy(Loss):
    """Of logits and targets in [0, 1], summed over the entries."""

    classifies: ClassVar[bool] = True

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        logits, target = self.pair(inputs)
        return target * jax.nn.softplus(-logits) + (1 - target) * jax.nn.softplus(logits)

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        logits, target = self.pair(inputs)

        def equation(move: jax.Array) -> tuple[jax.Array, jax.Array]:
            yes, no = jax.nn.sigmoid(logits - move), jax.nn.sigmoid(move - logits)
            return move - costate * ((1 - target) * yes - target * no), 1 + costate * yes * no

        return bracketed_newton(equation, -costate * target, costate * (1 - target), jnp.zeros_like(logits))[0]

    def correct(self, inputs: Inputs) -> jax.Array:
        logits, target = self.pair(inputs)
        return (logits > 0) == (target > 0.5)
