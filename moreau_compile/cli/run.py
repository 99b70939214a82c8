"""The `run` command."""

from pathlib import Path
from typing import Annotated

import typer

from moreau_compile.cli.shared import Cache, Overrides, Plugins, Spec, read_graph
from moreau_compile.errors import SpecError
lazy from moreau_compile.cli import runtime
lazy from moreau_compile.cli.compile_cache import configure_cache
lazy from moreau_compile.cli.progress import ProgressBar, outcome
lazy from moreau_compile.runs.legacy import accept_legacy_specs
lazy from moreau_compile.runs.run import run as run_graph
lazy from moreau_compile.training.course import train_of
lazy from moreau_compile.training.hosts import join_hosts


def run(
    spec: Spec,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. By default a fresh one under runs/.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in --out, or in this model's latest folder.")
    ] = False,
    plugins: Plugins = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    report: Annotated[
        bool, typer.Option(envvar="MOREAU_COMPILE_REPORT", help="Look inside the nodes, and write report.html.")
    ] = True,
    cache: Cache = True,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For several hosts: where process 0 listens.")
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="For several hosts: how many processes.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="For several hosts: this one, from 0.")] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST", help="For several hosts: this machine's address, for the others.")
    ] = None,
) -> None:
    """Train or solve a spec, and write a run folder."""

    if len({value is None for value in (coordinator, processes, process_id)}) > 1:
        raise SpecError("several hosts need --coordinator, --processes and --process-id", "give all three")
    configure_cache(cache)
    with accept_legacy_specs(out, resume):
        graph = read_graph(spec, overrides, plugins)
    runtime.use_cpu_devices(train_of(graph).devices // (processes or 1))
    if coordinator is not None:
        join_hosts(coordinator, processes or 1, process_id or 0, listen)
    with ProgressBar(shows=not (quiet or process_id)) as display:
        result = run_graph(graph, out=out, resume=resume, report=report, display=display)
    if not process_id:
        typer.echo(outcome(result))
