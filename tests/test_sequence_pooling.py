"""Pooling over an input with two axes, which may be a sequence or an image."""

import numpy as np
import pytest
from reference import assert_close, compiled, normal
from test_windows import SPEC, list_windows

import moreau_compile as mc


@pytest.mark.parametrize("node", [{"op": "max_pool"}, {"op": "avg_pool", "size": 2}])
def test_one_number_is_ambiguous_on_two_axes(node):
    with pytest.raises(mc.SpecError, match=r"ambiguous.*`size: \[2\]`.*`size: \[2, 2\]`"):
        compiled(SPEC, shape=[50, 4], node=node)


@pytest.mark.parametrize(("op", "reduce"), [("max_pool", np.nanmax), ("avg_pool", np.nanmean)])
@pytest.mark.parametrize(("stride", "padding"), [(3, 0), (2, 1)])
def test_sequence_pooling_matches_numpy(op, reduce, stride, padding):
    program = compiled(SPEC, shape=[10, 4], node={"op": op, "size": [3], "stride": stride, "padding": padding})
    batch = normal(0, x=(2, 10, 4))
    assert_close(program.forward({}, batch), reduce(list_windows(batch["x"], 3, stride, (padding,) * 2, np.nan), 2))


def test_mbp_through_sequence_pooling_equals_that_of_an_image_of_width_one():
    def compute_direction(shape, size):
        node = {"op": "max_pool", "size": size, "rules": {"states": "mbp"}}
        program = compiled(SPEC.replace("$node", "position, $node"), shape=shape, node=node)
        weights, batch = {"position": {"table": np.zeros(shape)}}, normal(0, x=(2, *shape))
        return program.value_and_directions(weights, batch)[1]["position"]["table"]

    assert_close(compute_direction([6, 2], [3]), compute_direction([6, 1, 2], [3, 1])[:, 0])


def test_saved_run_with_the_default_size_loads_as_an_image(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "spec.yaml").write_text("inputs: {x: {shape: [6, 4]}}\nnodes: [max_pool]\nobjective: squared_error")
    graph = mc.load(tmp_path / "spec.yaml")
    assert graph.type_of("max_pool").shape == mc.loads(mc.dumps(graph)).type_of("max_pool").shape == (3, 2, 1)
