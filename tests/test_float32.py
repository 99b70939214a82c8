"""The traps of single precision, under default settings and in JAX's default mode."""

import itertools
import re

import jax
import numpy as np
import pytest
import reference as ref
from reference import IBP, MBP, assert_close, compiled, normal, random_weights
from scipy import optimize
from test_affine import solve_ridge
from test_ops import ROWS, batch_for, probe, record
from test_shortcuts import solved_at

pytestmark = pytest.mark.usefixtures("without_x64")


def doubled(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), tree)


@pytest.mark.parametrize(("examples", "pixels"), [(40, 200), (300, 100)])
def test_ibp_on_raw_pixels(examples, pixels):
    spec = """
        inputs: {image: {shape: [$pixels]}, pull: {shape: [3]}}
        nodes: [{op: dense, features: 3, from: image, rules: {weights: {rule: ibp, damping: 0.01}}}]
        objective: {op: expr, expr: pull * x}
    """
    program, generator = compiled(spec, dtype="float32", pixels=pixels), np.random.default_rng(0)
    # Like photographs, these images vary in a few directions and hardly at all in the rest.
    images = np.round(255 * generator.dirichlet(np.ones(5), examples) @ generator.uniform(size=(5, pixels)))
    pulls = generator.normal(size=(examples, 3))
    design = np.vstack([np.c_[images, np.ones(examples)] / examples**0.5, 0.1 * np.eye(pixels + 1)])
    expected = np.linalg.lstsq(design, np.vstack([pulls / examples**0.5, np.zeros((pixels + 1, 3))]))[0]
    found = program.value_and_directions(random_weights(program), {"image": images, "pull": pulls})[1]["dense"]
    assert_close(np.vstack([found["kernel"], found["bias"]]), expected, 1e-3)


@pytest.mark.parametrize("grain", [0.0, 1.0, 30.0])
def test_ibp_on_a_convolution_of_raw_pixels(grain):
    spec = """
        inputs: {image: {shape: [10, 10, 3]}, pull: {shape: [8, 8, 2]}}
        nodes: [{op: conv, features: 2, kernel_size: 3, padding: valid, from: image, rules: {weights: ibp}}]
        objective: {op: expr, expr: pull * x}
    """
    program, noise = compiled(spec, dtype="float32"), normal(0, image=(20, 10, 10, 3), pull=(20, 8, 8, 2))
    images = np.round(np.linspace(60, 200, 20)[:, None, None, None] + grain * noise["image"])
    patches = np.lib.stride_tricks.sliding_window_view(images, (3, 3, 3), (1, 2, 3)).reshape(-1, 27)
    design = np.c_[patches, np.ones(len(patches))]
    expected = np.linalg.solve(design.T @ design / 20 + 0.5 * np.eye(28), design.T @ noise["pull"].reshape(-1, 2) / 20)
    found = program.value_and_directions(random_weights(program), noise | {"image": images})[1]["conv"]
    assert_close(np.vstack([found["kernel"].reshape(27, 2), found["bias"]]), expected, 1e-3)


@pytest.mark.parametrize(
    ("entry", "shape", "rule"),
    [
        ("op: dense", [6], {}),
        ("op: dense", [30], {"refresh": 8}),
        ("op: conv, kernel_size: [1, 1]", [2, 2, 4], {}),
    ],
    ids=["dense", "refresh", "conv"],
)
def test_ibp_does_not_amplify_the_null_space_of_repeated_columns_or_rows(entry, shape, rule):
    spec = f"""
        inputs: {{x: {{shape: $shape}}, costate: {{shape: $output_shape}}}}
        nodes: [{{name: node, {entry}, features: 2, from: x, rules: {{weights: $rule}}}}]
        objective: {{op: expr, expr: costate * x}}
    """
    output_shape, generator = [*shape[:-1], 2], np.random.default_rng(0)
    program = compiled(spec, dtype="float32", shape=shape, output_shape=output_shape, rule=IBP | rule)
    weights, costates = random_weights(program), np.float32(generator.normal(size=(13, *output_shape)))
    times = np.float32(generator.normal(size=(13, *shape)))
    times[..., :2] = generator.uniform(1.7e9, 1.73e9, (13, *shape[:-1], 1))
    pixels = np.float32(generator.integers(2**16, size=(3, *shape[:-1], 3))[np.arange(13) % 3]).repeat(10, -1)
    for x, damping in itertools.product([times, pixels[..., :: 30 // shape[-1]][..., : shape[-1]]], [0.5, 0.01]):
        design = x[1:].reshape(-1, shape[-1])
        expected = solve_ridge(np.c_[design, np.ones(len(design))], costates[1:].reshape(-1, 2), 12 * damping)
        options = {"mask": np.arange(13) > 0, "settings": {"node.weights.damping": damping}}
        actual = program.apply(weights, {"x": x, "costate": costates}, **options).directions["node"]
        assert_close(np.vstack([actual["kernel"].reshape(-1, 2), actual["bias"]]), expected, 1e-3)


def test_ibp_on_states_does_not_amplify_the_null_space_of_the_kernel():
    spec = """
        inputs: {x: {shape: [5]}, costate: {shape: [4]}}
        nodes:
          - {op: position, from: x}
          - {op: dense, features: 4, bias: false, rules: {states: {rule: ibp, damping: 0.01}}}
        objective: {op: expr, expr: costate * x}
    """
    batch, kernel = normal(0, x=(1, 5), costate=(1, 4)), np.float32(3e4 * normal(0, k=(5, 2))["k"]).repeat(2, 1)
    weights = {"position": {"table": np.zeros(5)}, "dense": {"kernel": kernel}}
    actual = compiled(spec, dtype="float32").apply(weights, batch).directions["position"]["table"]
    assert_close(actual, solve_ridge(kernel.T, batch["costate"][0], 0.01), 1e-3)


@pytest.mark.parametrize("rule", [MBP, IBP], ids=["mbp", "ibp"])
@pytest.mark.parametrize("name", ["dense-tanh", "tanh", "relu", "max_pool", "conv", "layer_norm"])
def test_costates_of_every_size_keep_their_digits(name, rule):
    row = ROWS[name]
    program = probe(row, rule, rule, dtype="float32")
    weights, batch = random_weights(program), batch_for(row, 2)

    def expected(alpha):
        return record(row, doubled(weights), batch, alpha, states=rule, weights=rule)[0].finish(1 / 2)[1]

    # Below this α the directions are proportional to it, and SciPy's own differences begin to cancel.
    linear = jax.tree.map(lambda leaf: leaf / 1e-6, expected(1e-6))
    for alpha in (1e-2, 1e-4, 1e-8, 1e-25):
        found = doubled(program.value_and_directions(weights, batch, settings={"alpha": alpha})[1])
        wanted = expected(alpha) if alpha > 1e-6 else jax.tree.map(lambda leaf: alpha * leaf, linear)  # noqa: B023
        assert_close(found, wanted, 2e-4)
    assert not ref.ravel(program.value_and_directions(weights, batch, settings={"alpha": 0.0})[1]).any()


@pytest.mark.parametrize("rule", [MBP, IBP], ids=["mbp", "ibp"])
def test_tanh_with_costates_that_defeat_plain_newton(rule):
    points, costates = np.linspace(-4, 4, 200), np.resize([2.0, -2.0, 6.0], 200)

    def cost(moves):
        change = np.tanh(points - moves) - np.tanh(points)
        return costates * change + (change**2 + moves**2 / 2 if rule is IBP else moves**2) / 2

    lowest = cost(np.linspace(-9, 9, 9001)[:, None]).min(0)
    assert (cost(solved_at("op: tanh", rule, points, costates, "float32")) - lowest).max() < 1e-8


def test_cross_entropy_from_a_tiny_alpha_to_a_huge_one():
    spec = """
        inputs: {x: {shape: [10]}, label: {dtype: int}}
        nodes: [{op: position, from: x}]
        objective: {op: cross_entropy, target: label, rule: mbp}
    """
    program, weights = compiled(spec, dtype="float32"), {"position": {"table": np.zeros(10)}}
    logits = 4 * normal(0, x=10)["x"]
    for label in (logits.argmax(), logits.argmin()):
        for alpha in (1e-20, 1e-8, 1.0, 10.0, 1e4):
            batch, target = {"x": logits[None], "label": label[None]}, np.eye(10)[label]
            found = doubled(program.apply(weights, batch, settings={"alpha": alpha}).directions["position"]["table"])
            root = optimize.root(
                lambda u, a=alpha, t=target: u - ref.softmax(logits - a * u) + t, found / alpha, tol=1e-13
            )
            assert np.abs(root.fun).max() < 1e-12
            assert_close(found, alpha * root.x, 1e-4)


def count_cuda_products(function, program, batch):
    """Count the matrix products and convolutions lowered for CUDA: those at default precision, and the rest."""
    traced = jax.jit(function).trace(random_weights(program), batch)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    full_count = sum(line.count("HIGHEST") == 2 for line in products)
    return len(products) - full_count, full_count


@pytest.mark.parametrize(
    ("name", "block", "rule", "row_count"),
    [
        ("dense", "weights", IBP, 3),
        ("dense", "weights", IBP | {"refresh": 4}, 8),
        ("conv", "weights", IBP, 1),
        ("conv", "weights", IBP, 8),
        ("conv", "states", IBP, 2),
        ("conv-valid", "weights", MBP, 8),
        ("dense-tanh", "weights", MBP, 8),
        ("dense-tanh", "states", MBP, 2),
        ("expr-affine", "weights", IBP, 2),
        ("attention", "weights", MBP, 2),
    ],
)
def test_every_product_of_a_solve_has_full_precision_on_cuda(name, block, rule, row_count):
    row = ROWS[name]
    # With every other block frozen, the solve and the forward pass are all that is lowered.
    spec = f"""
        inputs: $inputs
        nodes:
          - {{name: in0, op: position, from: data0, frozen: $freeze_states}}
          - {{name: node, {row.entry}, from: $reads, frozen: $freeze_weights, rules: {{{block}: $rule}}}}
        objective: {{op: expr, expr: sin(x)}}
    """
    values = {
        "inputs": {key: {"shape": shape} for key, shape in zip(["data0", "in1"], row.shapes, strict=False)},
        "reads": ["in0", "in1"][: len(row.shapes)],
        "freeze_states": block == "weights",
        "freeze_weights": block == "states",
    }
    program = compiled(spec, dtype="float32", rule=rule, **values)
    batch = {key: np.ones((row_count, *entry["shape"])) for key, entry in values["inputs"].items()}
    forward_count, _ = count_cuda_products(program.objective, program, batch)
    default_count, full_count = count_cuda_products(program.apply, program, batch)
    assert default_count == forward_count > 0
    assert full_count > 0
