"""The convolution primitive and the Gram matrix of patches, against XLA's convolution and explicit patches."""

import jax
import numpy as np
import pytest

from moreau_compile.ops import patches
from moreau_compile.ops.convolution import convolve
from moreau_compile.ops.windows import Window

GEOMETRIES = [
    ((6, 8, 3), Window((5, 5), (1, 1), "same")),
    ((7, 9, 5), Window((3, 2), (2, 1), "valid")),
    ((9, 8, 2), Window((5, 6), (2, 2), "same")),
    ((8, 7, 1), Window((2, 3), (3, 2), 3)),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(patches, "CHUNK_ENTRIES", 2000)


def arrays(shape, window):
    random = np.random.default_rng(0)
    return random.normal(size=(6, *shape)), random.normal(size=(*window.size, shape[-1], 4))


@pytest.mark.parametrize(("shape", "window"), GEOMETRIES)
def test_derivatives_to_second_order_equal_those_of_xla(shape, window):
    def by_xla(window, images, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(images, kernel, window.stride, window.pads(shape), None, None, layout)

    def derivatives(function, images, kernel):
        def value(images, kernel):
            return jax.numpy.sin(jax.vmap(lambda image: function(window, image[None], kernel))(images)).sum()

        gradient = jax.grad(value, (0, 1))
        second = jax.grad(lambda *at: sum((part**2).sum() for part in gradient(*at)), (0, 1))
        each = jax.vmap(lambda image: gradient(image[None], kernel))(images)
        return value(images, kernel), gradient(images, kernel), second(images, kernel), each

    ours, theirs = (jax.jit(derivatives, static_argnums=0)(one, *arrays(shape, window)) for one in (convolve, by_xla))
    jax.tree.map(lambda got, want: np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9), ours, theirs)


@pytest.mark.parametrize(("shape", "window"), GEOMETRIES)
def test_the_gram_matrix_equals_that_of_explicit_patches(shape, window):
    images, _ = arrays(shape, window)
    padded = np.pad(images, [(0, 0), *window.pads(shape), (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(padded, window.size, (1, 2))
    rows = np.moveaxis(views[:, :: window.stride[0], :: window.stride[1]], 3, -1)
    rows = rows.reshape(-1, np.prod(rows.shape[3:]))
    gram, total = jax.jit(patches.patch_moments, static_argnums=0)(window, images)
    np.testing.assert_allclose(gram, rows.T @ rows, atol=1e-10)
    np.testing.assert_allclose(total, rows.sum(0), atol=1e-10)
