"""The commands that read a spec and train nothing."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
lazy import jax

from moreau_compile.cli.finished import Force
from moreau_compile.cli.shared import Overrides, Plugins, Spec, load_plugins, read_graph
lazy from moreau_compile.cli.picture import save_picture
lazy from moreau_compile.data import Preprocessing
lazy from moreau_compile.loading import located
lazy from moreau_compile.program import Program
lazy from moreau_compile.runs.history import adapt_inputs, load_history, load_run_dataset, validate_outputs
lazy from moreau_compile.runs.start_from import validate_initial_values
lazy from moreau_compile.spec.schema import json_schema
lazy from moreau_compile.training.course import Course, batches_of, train_of
lazy from moreau_compile.training.metrics import metrics_for, validate_monitor
lazy from moreau_compile.training.preflight import validate_run_settings


def check(
    spec: Spec,
    overrides: Overrides = None,
    plugins: Plugins = None,
    data: Annotated[bool, typer.Option("--data", help="Also read and check all of the data.")] = False,
) -> None:
    """Validate a spec, and report every error as `file:line: cause; remedy`."""
    graph = read_graph(spec, overrides, plugins)

    rows = ""
    with located(graph):
        if data or train_of(graph).start_from:
            graph = adapt_inputs(graph, history := load_history(graph))
        lowering, train = Program(graph).lowering, train_of(graph)
        validate_run_settings(graph, lowering)
        if train.start_from:
            validate_initial_values(train.start_from, lowering)
    if data:
        with located(graph):
            validate_outputs(graph, dataset := load_run_dataset(graph, history))
            course = Course.of(train, batches_of(graph, dataset), dataset)
            validate_monitor(train.monitor, getattr(metrics_for(lowering.layout, dataset), "names", ()))
        for line in (*_describe_schema(dataset.preprocessing), *dataset.notes) if dataset else ():
            typer.echo(line)
        rows = f", {course.steps:,} steps" + (f" over {len(dataset.train):,} training rows" if dataset else "")
    weights = sum(leaf.size for leaf in jax.tree.leaves(graph.weight_shapes()))
    typer.echo(f"{spec}: ok ({len(graph.placed)} node{'s' * (len(graph.placed) > 1)}, {weights:,} weights{rows})")


def _describe_schema(schema: Preprocessing) -> Iterator[str]:
    """Yield a line for each role that columns of the table have."""
    roles = {
        "numbers": [column.name for column in schema.columns if column.levels is None],
        "categories": [f"{column.name} ({column.width})" for column in schema.columns if column.levels is not None],
        "not features": schema.id_columns,
    }
    for role, names in roles.items():
        if names:
            yield f"{role}: {', '.join(names[:12])}" + (f" and {len(names) - 12:,} more" if names[12:] else "")


def explain(
    spec: Spec,
    overrides: Overrides = None,
    plugins: Plugins = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="By default the spec's.")] = None,
    picture: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")] = None,
    force: Force = False,
) -> None:
    """Show each node's shape, its rules, how each is computed and why, and the cost relative to gbp."""

    graph = read_graph(spec, overrides, plugins)
    with located(graph):
        program = Program(graph)
        if picture:
            save_picture(picture, force, graph, program.lowering, batch_size)
        typer.echo(program.explain(batch_size))


def schema(plugins: Plugins = None) -> None:
    """Print the JSON Schema of specs."""

    load_plugins(plugins)
    typer.echo(json.dumps(json_schema(), indent=2))
