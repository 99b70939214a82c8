"""The `sweep` command."""

from pathlib import Path
from typing import Annotated

import typer

from moreau_compile.cli.shared import Cache, Overrides, Plugins, load_plugins, parsed
from moreau_compile.errors import RunError
lazy from moreau_compile.cli import runtime
lazy from moreau_compile.cli.compile_cache import configure_cache
lazy from moreau_compile.cli.progress import ProgressBar
lazy from moreau_compile.runs.legacy import accept_legacy_specs
lazy from moreau_compile.runs.recorder import LoggingDisplay
lazy from moreau_compile.runs.sweep import Sweeper
lazy from moreau_compile.runs.sweep_variants import parse_vary, variants_of
lazy from moreau_compile.training.course import train_of


def sweep(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="One or more YAML specs.")],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Try each value. Several give every combination.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Run each variant with this many seeds.")] = 1,
    overrides: Overrides = None,
    rank: Annotated[
        str | None, typer.Option(metavar="METRIC", help="By default validation_loss, or else train_loss.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="METRIC=VALUE", help="Time each run to a goal, as in train_loss=0.05.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. By default a fresh one under runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Do only the runs that the folder lacks.")] = False,
    keep_weights: Annotated[
        bool, typer.Option("--keep-weights", help="Keep every run's weights, and not only the best variant's.")
    ] = False,
    plugins: Plugins = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    cache: Cache = True,
) -> None:
    """Run variants of specs side by side, and rank them."""

    configure_cache(cache)
    load_plugins(plugins)
    with accept_legacy_specs(out, resume):
        variants = variants_of(specs, parse_vary(vary or ()), seeds, parsed(overrides))
    for variant in variants:
        runtime.use_precision(variant.graph)
        runtime.use_cpu_devices(train_of(variant.graph).devices)
    with ProgressBar(shows=not quiet) as bar:
        bar.bar.update(bar.task, description="runs")
        display = LoggingDisplay() if quiet else bar
        result = Sweeper(variants, seeds, rank, until, keep_weights).run(out, resume, display)
    typer.echo(f"{result}\nsaved in {result.folder}" + f"; the best run is {result.best}" * bool(result.best))
    if all(standing.failures == seeds for standing in result.ranking):
        raise RunError(f"every run failed; in the first, {result.ranking[0].trials[0].summary['error']}")
