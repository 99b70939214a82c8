"""Minimise a plain function by proximal steps, with `mc.moreau_grad` in place of `jax.grad`.

The function is a lasso. Its kinks keep gradient descent from settling, and at this step size it diverges.
"""

import jax
import jax.numpy as jnp
import numpy as np

import moreau_compile as mc

ALPHA, PENALTY = 10.0, 0.1
generator = np.random.default_rng(0)
design = generator.normal(size=(40, 6))
measured = design @ [2, 0, 0, -1, 0, 0] + 0.1 * generator.normal(size=40)


def lasso(weights: jax.Array) -> jax.Array:
    return jnp.mean((design @ weights - measured) ** 2) / 2 + PENALTY * jnp.abs(weights).sum()


moreau_gradient = jax.jit(mc.moreau_grad(lasso, alpha=ALPHA))
gradient = jax.jit(jax.grad(lasso))

proximal = plain = jnp.ones(6)
for _ in range(8):
    proximal -= moreau_gradient(proximal)  # α is inside the Moreau gradient
    plain -= ALPHA * gradient(plain)

print(f"proximal steps: cost {lasso(proximal):.4g} at {np.round(proximal, 3)}")
print(f"gradient steps: cost {lasso(plain):.4g}")
