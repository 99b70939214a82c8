"""Flips and crops move every input on the image's grid together with the image."""

import jax
import numpy as np
import pytest

import moreau_compile as mc
from moreau_compile.data.augment import build_augmentation
from moreau_compile.data.input_specs import InputSpec
from moreau_compile.errors import SpecError
from moreau_compile.masks.axes import Positions

ROW_COUNT = 200
IMAGE = np.arange(1.0, 25.0).reshape(4, 6)


def augment_example(example, declared=None, crop=1, mask=None):
    shapes = {name: array.shape for name, array in example.items()}
    specs = {name: InputSpec(shape, example[name].dtype) for name, shape in (shapes | (declared or {})).items()}
    specs["x"] = InputSpec(specs["x"].shape, specs["x"].dtype, (Positions(mask, shapes["x"][0]),) if mask else ())
    batch = {name: np.stack([array.reshape(specs[name].shape)] * ROW_COUNT) for name, array in example.items()}
    return jax.device_get(jax.jit(build_augmentation(specs, shapes, (), True, crop))(batch, jax.random.key(0)))


def upsample(images):
    return images.repeat(2, -2).repeat(2, -1)


def test_per_pixel_inputs_stay_paired_with_their_pixels():
    example = {
        "x": IMAGE,
        "quantity": np.stack([2 * IMAGE + 7, -IMAGE], -1),
        "classes": (IMAGE % 3 + 1).astype(np.int32),
        "is_valid": IMAGE % 2 == 0,
        "declared_flat": IMAGE + 1,
        "fine": upsample(IMAGE),
        "label": np.arange(5.0),
    }
    batch = augment_example(example, {"declared_flat": (24,)})
    x, padded = batch["x"], np.pad(IMAGE, 1, "symmetric")
    views = [side[i : i + 4, j : j + 6] for side in (padded, padded[:, ::-1]) for i in range(3) for j in range(3)]
    assert {row.tobytes() for row in x} == {view.tobytes() for view in views}
    np.testing.assert_array_equal(batch["quantity"], np.stack([2 * x + 7, -x], -1))
    np.testing.assert_array_equal(batch["classes"], x % 3 + 1)
    np.testing.assert_array_equal(batch["is_valid"], x % 2 == 0)
    np.testing.assert_array_equal(batch["declared_flat"], x.reshape(ROW_COUNT, 24) + 1)
    np.testing.assert_array_equal(batch["fine"], upsample(x))
    np.testing.assert_array_equal(batch["label"], np.tile(np.arange(5.0), (ROW_COUNT, 1)))


def test_flat_target_moves_with_flat_image_and_mask_moves_with_image_rows():
    example = {"x": IMAGE.ravel(), "y": 2 * IMAGE.ravel(), "is_valid": np.array([True, True, False, False])}
    batch = augment_example(example, {"x": (4, 6)}, mask="is_valid")
    np.testing.assert_array_equal(batch["y"], 2 * batch["x"].reshape(ROW_COUNT, 24))
    np.testing.assert_array_equal(batch["is_valid"], batch["x"][:, :, 0] <= 12)


def test_coarse_target_is_flipped():
    batch = augment_example({"x": upsample(IMAGE), "y": IMAGE}, crop=0)
    assert len(np.unique(batch["y"], axis=0)) == 2
    np.testing.assert_array_equal(upsample(batch["y"]), batch["x"])


@pytest.mark.parametrize(("shape", "crop"), [((2, 3), 1), ((6, 9), 1), ((3, 4, 6), 0), ((5, 4), 0), ((48,), 0)])
def test_target_that_cannot_follow_the_image_is_rejected(shape, crop):
    with pytest.raises(SpecError, match="cannot move with the 4×6 image 'x'"):
        augment_example({"x": IMAGE, "y": np.zeros(shape)}, crop=crop)


def test_training_recovers_an_affine_per_pixel_target_under_flip_and_crop(tmp_path):
    images = np.random.default_rng(0).normal(size=(8, 4, 4, 1))
    spec = mc.loads("""
        inputs: {x: {shape: [4, 4, 1]}, y: {shape: [4, 4, 1]}}
        nodes: [{op: conv, features: 1, kernel_size: 1}]
        objective: {op: squared_error, target: y}
        optimizer: {learning_rate: 0.03}
    """)
    overrides, data = {"data.flip": True, "data.crop": 2}, {"x": images, "y": 2 * images + 1}
    weights = mc.run(spec, overrides, tmp_path / "run", data=data, report=False).weights["conv"]
    np.testing.assert_allclose([weights["kernel"].item(), weights["bias"].item()], [2, 1], atol=1e-5)
