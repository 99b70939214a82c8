"""Windows over an input with two axes, which may be a sequence or an image."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from reference import assert_close, compiled, normal, random_weights

import moreau_compile as mc

SPEC = """
    inputs: {x: {shape: $shape}}
    nodes: [$node]
    objective: {op: squared_error}
"""
CONV = {"op": "conv", "features": 2}


def list_windows(sequences, size, stride, padding, fill=0.0):
    """The result has the axes (row, position, offset, channel)."""
    padded = np.pad(sequences, [(0, 0), padding, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, size, 1)[:, ::stride].swapaxes(2, 3)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ([50, 4], {"kernel_size": 3}, r"<spec>:\d.*ambiguous.*`kernel_size: \[3\]`.*`kernel_size: \[3, 3\]`"),
        ([5, 5, 2], {"kernel_size": [3]}, r"needs a sequence.*\[3, 3\]"),
        ([50, 4], {"kernel_size": [3], "stride": [2, 1]}, "two axes"),
        ([2, 4], {"kernel_size": [3], "padding": "valid"}, "no smaller than its window"),
    ],
)
def test_convolution_rejects_a_size_that_does_not_fit_the_axes(shape, settings, message):
    with pytest.raises(mc.SpecError, match=message):
        compiled(SPEC, shape=shape, node=CONV | settings)


@pytest.mark.parametrize(("stride", "padding", "pads"), [(1, "same", (1, 1)), (2, "valid", (0, 0)), (3, 2, (2, 2))])
def test_sequence_convolution_matches_numpy(stride, padding, pads):
    program = compiled(SPEC, shape=[9, 4], node=CONV | {"kernel_size": [3], "stride": stride, "padding": padding})
    weights, batch = random_weights(program), normal(0, x=(2, 9, 4))
    windows, conv = list_windows(batch["x"], 3, stride, pads), weights["conv"]
    assert_close(program.forward(weights, batch), np.einsum("npki,kio->npo", windows, conv["kernel"]) + conv["bias"])


@pytest.mark.parametrize("length", [4, 12])
def test_ibp_on_a_sequence_convolution_is_ridge_regression(length):
    node = CONV | {"kernel_size": [3], "bias": False, "rules": {"weights": {"rule": "ibp", "damping": 0.5}}}
    program = compiled(SPEC, shape=[length, 2], node=node)
    weights, batch = random_weights(program), normal(0, x=(2, length, 2))
    design = list_windows(batch["x"], 3, 1, (1, 1)).reshape(-1, 6)
    gram = design.T @ design / 2
    expected = np.linalg.solve(gram + 0.5 * np.eye(6), gram @ weights["conv"]["kernel"].reshape(6, 2))
    assert_close(program.value_and_directions(weights, batch)[1]["conv"]["kernel"], expected.reshape(3, 2, 2))


def test_inferred_grey_images_accept_one_number_and_float_arrays_do_not(tmp_path):
    text = f"""
        nodes: [{{op: conv, features: 2, kernel_size: 3}}, {{op: max_pool}}]
        objective: {{op: squared_error}}
        data: {{source: npz, path: {tmp_path / "data.npz"}}}
    """
    np.savez(tmp_path / "data.npz", x=np.ones((3, 6, 4), np.uint8))
    graph = mc.loads(text)
    assert graph.type_of("max_pool").shape == mc.loads(mc.dumps(graph)).type_of("max_pool").shape == (3, 2, 2)
    np.savez(tmp_path / "data.npz", x=np.ones((3, 6, 4)))
    with pytest.raises(mc.SpecError, match="ambiguous"):
        mc.loads(text)
