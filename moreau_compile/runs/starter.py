"""Starter specs, which train well as they are and say what to change."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moreau_compile.data import Csv, load_dataset
from moreau_compile.data.images import CIFAR_FILES, find_files, find_idx_file
from moreau_compile.errors import SpecError
from moreau_compile.loading import loads
from moreau_compile.settings import pick
lazy from moreau_compile.runs.starter_table import propose_columns

_NETWORK = """\
rules:                  # how each node is back-propagated: gbp (the gradient), mbp or ibp
  states: gbp
  weights: {{rule: ibp, damping: 1}}
nodes:                  # each reads the one before it
{nodes}
objective: {{op: {loss}, target: {target}}}
optimizer:
  name: sgd
  momentum: 0.9
  learning_rate: {{schedule: linear, start: {rate}, end: 0}}{more}
train: {{{train}, keep: best}}   # ends with the weights that did best on the validation rows
"""
_DENSE = """\
  - {{name: hidden, op: dense, features: {width}}}
  - relu
  - {{name: output, op: dense, features: {outputs}}}"""
_CONVOLUTIONS = """\
  - {name: first, op: conv, features: 16, kernel_size: 3, from: image}
  - relu
  - {op: max_pool, size: 2}
  - {name: second, op: conv, features: 32, kernel_size: 3}
  - relu
  - {op: max_pool, size: 2}
  - flatten
  - {name: output, op: dense, features: 10}   # one for each class"""
_RECURRENT = """\
  - {name: memory, op: gru, features: 32, rules: {weights: gbp}}   # or rnn, lstm; it gives its last state
  - {name: output, op: dense, features: 4}"""
_DIGITS = "data: {source: digits, validation: 0.1}   # scikit-learn's 8×8 handwritten digits\n"
_CONTROL = """\
name: pendulum
dtype: float64
constants: {g: 10, friction: 0.01}
nodes:
  - name: swing
    op: ode
    length: 100         # steps, each with its own control
    dt: 0.02
    integrator: rk4
    start: {theta: 0, omega: 0}
    controls: {torque: {init: 0, bounds: [-8, 8]}}
    derivatives:
      theta: omega
      omega: -g * sin(theta) - friction * omega + torque
    running_cost: 1e-6 * torque**2
objective: {op: expr, expr: "(theta - pi)**2 + 0.1 * omega**2"}   # end upright and at rest
oracle: dual            # Gauss–Newton steps on the whole trajectory
alpha: auto
train: {steps: 100}     # at most: it stops once the cost settles
"""
TEMPLATES = ("digits", "classification", "regression", "images", "sequences", "control")
STEPS_FOR_A_TABLE = 1000
TABLE_KEYS = ("encoding", "columns", "decimal", "keep_case", "missing_values", "id", "categorical", "time")
"""The keys under `data` that `--set` may give."""


def _network(nodes: str, train: str, rate: float, loss: str = "cross_entropy", more: str = "") -> str:
    target = "label" if loss == "cross_entropy" else "value"
    return _NETWORK.format(nodes=nodes, train=train, rate=rate, loss=loss, target=target, more=more)


def _text(name: str) -> str:
    """A user's name for something, as YAML."""
    is_plain = re.fullmatch(r"\w[\w./-]*", name) and name.lower() != "null"
    return name if is_plain else json.dumps(name, ensure_ascii=not name.isprintable())


def _listed(names: Sequence[str]) -> str:
    return f"[{', '.join(map(_text, names))}]"


def _opening(data: Path, spec: Path, source: str) -> str:
    """Paths in a spec are relative to it, so the two can move together."""
    path = data if data.is_absolute() else Path(os.path.relpath(data.resolve(), spec.resolve().parent))
    name = data.resolve().name.partition(".")[0] or "model"
    return f"name: {_text(name)}\ndata:\n  source: {source}\n  path: {_text(path.as_posix())}\n"


def _read_table_source(data: Path, target: str, overrides: Mapping[str, Any]) -> Csv:
    allowed = tuple(f"data.{key}" for key in TABLE_KEYS)
    keys = {pick(key, allowed, "key for --set").removeprefix("data."): value for key, value in overrides.items()}
    return Csv(path=data, target=target, **keys)


def _format_table_spec(data: Path, source: Csv, template: str | None, spec: Path) -> tuple[str, list[str]]:
    table = propose_columns(source)
    if template == "classification" and not table.class_count:
        hint = "use --template regression, or list it under `categorical`"
        raise SpecError(f"the column '{table.target}' holds quantities and not classes", hint)
    if table.class_count == 1:
        raise SpecError(f"the column '{table.target}' is the same in every row", "choose another --target")
    classes = None if template == "regression" else table.class_count
    if not table.features:
        raise SpecError(f"{data} has no column to predict '{table.target}' from", "add numbers or categories")
    lines = {
        f"encoding: {_text(source.encoding)}": "encoding" in source.model_fields_set,
        f"columns: {_listed(source.columns)}": source.columns,
        f"decimal: {source.decimal}": source.decimal,
        f"keep_case: {json.dumps(source.keep_case)}": source.keep_case is not None,
        f"missing_values: {_listed(source.missing_values)}": source.missing_values,
        f"target: {_text(table.target)}   # {f'{classes} classes' if classes else 'a quantity'}": True,
        f"time: {_text(table.time or '')}   # the latest rows are held out; remove it for a random split": table.time,
        f"id: {_listed(table.ids)}   # not used as features, and copied into predictions": table.ids,
        f"features: {_listed(table.features)}": True,
        f"categorical: {_listed(table.categorical)}": table.categorical,
        f"missing: median   # fills the gaps in {_listed(table.incomplete)}": table.incomplete,
        "validation: 0.15": True,
        "test: 0.15": True,
        "standardize: true": True,
        "standardize_target: true   # predictions stay in the column's own units": not classes,
    }
    text = _opening(data, spec, {".parquet": "parquet", ".tsv": "tsv"}.get(data.suffix.lower(), "csv"))
    text += "".join(f"  {line}\n" for line, applies in lines.items() if applies)
    batch_size = 32 if table.row_count < 2000 else 128
    epochs = min(max(round(STEPS_FOR_A_TABLE * batch_size / (0.7 * table.row_count)), 20), 100)
    nodes, train = _DENSE.format(width=64, outputs=classes or 1), f"epochs: {epochs}, batch_size: {batch_size}"
    # A small table is soon learnt by heart, so the fewer its rows, the stronger the decay.
    decay = f"\n  weight_decay: {min(8 / table.row_count, 0.03):.1g}"
    text += _network(nodes, train, 0.2, "cross_entropy" if classes else "squared_error", decay)
    # Loading the data as `run` does guarantees that the spec is usable.
    graph = loads(text, {"data.path": data})
    return text, [*table.notes, *load_dataset(graph.sections["data"], graph).notes]  # type: ignore[arg-type]


def _build_table_spec(
    data: Path, target: str, template: str | None, spec: Path, overrides: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Errors lose their position in the unwritten spec, and say how to pass the keys that they name."""
    try:
        return _format_table_spec(data, _read_table_source(data, target, overrides), template, spec)
    except SpecError as error:
        fault = error.faults[0]
        key = next((key for key in re.findall(r"`(\w+)", fault.remedy) if key in TABLE_KEYS), None)
        raise SpecError(fault.cause, fault.remedy + (f" (for init: --set data.{key}=…)" if key else "")) from None


def _images(data: Path | None, spec: Path) -> str:
    if data is None:
        text = f"name: images\n{_DIGITS}inputs: {{image: {{shape: [8, 8, 1]}}, label: {{dtype: int}}}}\n"
        return text + _network(_CONVOLUTIONS, "epochs: 20, batch_size: 64", 0.3)
    if not data.is_dir():
        raise SpecError(f"{data} is not a directory", "name an MNIST-style directory, or CIFAR-10's binary one")
    is_cifar = bool(find_files(data, CIFAR_FILES["train"]))
    if not (is_cifar or (find_idx_file(data, "train", "images") and find_idx_file(data, "train", "labels"))):
        hint = "name an MNIST-style or CIFAR-10 binary directory, or a table with --target"
        raise SpecError(f"{data} holds no IDX images with labels and no CIFAR-10 batches", hint)
    text = _opening(data, spec, "cifar10" if is_cifar else "idx")
    return f"{text}  validation: 0.1\n  standardize: true\n" + _network(
        _CONVOLUTIONS, "epochs: 3, batch_size: 128", 0.3
    )


def build_starter(
    spec: Path, template: str | None, data: Path | None, target: str | None, overrides: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Return the text of a starter spec, and notes on what was inferred about its table.

    Args:
        spec: The path that the spec will have.
        template: One of `TEMPLATES`, by default the one that suits `data`.
        data: A table, or a directory of images.
        target: The table's column to predict.
        overrides: Values for `TABLE_KEYS`, under keys such as `data.encoding`.
    """
    template = template and pick(template, TEMPLATES, "template")
    if template is None and target is None and (data is None or data.is_dir()):
        template = "images" if data else "digits"
    if template in (None, "classification", "regression"):
        if data is None or target is None:
            raise SpecError("a table needs a file and the column to predict", "give --data FILE --target COLUMN")
        return _build_table_spec(data, target, template, spec, overrides)
    for option, is_given in {"--target": target, "--data": data and template != "images", "--set": overrides}.items():
        if is_given:
            raise SpecError(f"the {template} template takes no {option}", "leave it out, and edit the spec")
    return _get_template_text(template, data, spec), []


def _get_template_text(template: str, data: Path | None, spec: Path) -> str:
    match template:
        case "images":
            return _images(data, spec)
        case "sequences":
            text = "name: sequences\n# A generated task. For your own, use {source: npz, path: FILE} or text.\n"
            text += "data: {source: temporal_order, length: 30, examples: 10000, validation: 0.1}\n"
            return text + _network(_RECURRENT, "epochs: 10, batch_size: 64", 0.3, more="\n  clip_norm: 1")
        case "control":
            return _CONTROL
    nodes = _DENSE.format(width=128, outputs=10)
    return f"name: digits\n{_DIGITS}" + _network(nodes, "epochs: 30, batch_size: 64", 0.3)
