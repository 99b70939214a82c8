"""A finished run as one serialised function, which needs JAX and nothing of this package."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moreau_compile.data import Preprocessing
from moreau_compile.data.input_specs import build_input_specs
from moreau_compile.errors import RunError, SpecError, first_line
from moreau_compile.runs.finished import Run
from moreau_compile.runs.predict import is_in_target_units

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
MAX_FLOAT32_OFFSET = 1e3
"""In standard deviations. float32 rounds values with a larger mean by over 6e-5 standard deviations."""


def _get_scaling(fitted: Preprocessing, name: str | None, values: jax.Array) -> tuple[Any, Any]:
    """Return the mean and the standard deviation of each entry of one example."""
    if name not in fitted.scalings:
        return 0, 1
    scaling = fitted.scalings[name]
    mean, std = (np.resize(entry, values.shape[1:]).astype(values.dtype) for entry in (scaling.mean, scaling.deviation))
    return mean, std


def exported(run: Run) -> jax.export.Exported:
    """A function of the inputs by name, with the weights and the standardisation built in."""
    input_specs = {name: spec for name, spec in build_input_specs(run.graph).items() if spec.for_output}
    if not input_specs:
        raise SpecError("the graph's output depends on no input", "read its result from weights.safetensors")
    restored = run.preprocessing.target if is_in_target_units(run.graph) else None
    scalings = [scaling for name, scaling in run.preprocessing.scalings.items() if name in (*input_specs, restored)]
    needs_float64 = any(np.any(np.abs(s.mean) > MAX_FLOAT32_OFFSET * np.array(s.deviation)) for s in scalings)

    def get_external_dtype(dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float64) if needs_float64 and dtype.kind == "f" else dtype

    # The compiler needs to know its batch size. In evaluation rows are independent, so each is a batch of one.
    @jax.vmap
    def model(example: dict[str, jax.Array]) -> jax.Array:
        batch = {}
        for name, value in example.items():
            mean, std = _get_scaling(run.preprocessing, name, value := value[None])
            is_scaled = name in run.preprocessing.scalings
            batch[name] = ((value - mean) / std if is_scaled else value).astype(input_specs[name].dtype)
        outputs = run.program.forward(run.weights, batch, buffers=run.buffers)
        outputs = outputs.astype(get_external_dtype(outputs.dtype))
        mean, std = _get_scaling(run.preprocessing, restored, outputs)
        return (outputs * std + mean)[0]

    (rows,) = jax.export.symbolic_shape("rows")
    try:
        with jax.enable_x64(True) if needs_float64 else nullcontext():
            batch = {
                name: jax.ShapeDtypeStruct((rows, *spec.shape), get_external_dtype(spec.dtype))
                for name, spec in input_specs.items()
            }
            return jax.export.export(jax.jit(model), platforms=PLATFORMS)(batch)
    except SpecError:
        raise
    except (ValueError, TypeError, NotImplementedError) as error:
        remedy = "use ops that work for any number of rows and on every platform"
        raise RunError(f"JAX cannot export this graph: {first_line(error)}; {remedy}") from error


def usage(function: jax.export.Exported, path: Path) -> str:
    """How to call the file."""
    (batch,), _ = jax.tree.unflatten(function.in_tree, function.in_avals)
    inputs = ", ".join(f"{name!r}: {kind}" for name, kind in batch.items())
    is_wide = function.out_avals[0].dtype == np.float64
    lines = [
        f"wrote {path}. To use it:",
        *['  jax.config.update("jax_enable_x64", True)'] * is_wide,
        f'  model = jax.export.deserialize(bytearray(open({str(path)!r}, "rb").read()))',
        f"  model.call({{{inputs}}})  # gives {function.out_avals[0]}",
    ]
    return "\n".join(lines)
