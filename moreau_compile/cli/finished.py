"""The commands that use a finished run."""

import io
import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from moreau_compile.cli.shared import Cache, Folder, Plugins, load_plugins
from moreau_compile.errors import RunError, SpecError
lazy from moreau_compile.cli.compile_cache import configure_cache
lazy from moreau_compile.cli.runtime import use_precision
lazy from moreau_compile.runs.export import exported, usage
lazy from moreau_compile.runs.files import replacing, write
lazy from moreau_compile.runs.finished import Run, load_run, saved_graph
lazy from moreau_compile.runs.folder import EXPORT
lazy from moreau_compile.runs.spreadsheet import write_csv

Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]


def _read_run(folder: Path, plugins: list[Path] | None) -> Run:

    load_plugins(plugins)
    use_precision(graph := saved_graph(folder))
    return load_run(folder, graph)


def check_target(path: Path, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise SpecError(f"cannot make a file at {path}", "name a file in a folder that exists")
    if path.exists() and not (force and path.is_file()):
        raise SpecError(f"{path} exists", "name another file, or add --force to replace it")


def predict(
    folder: Folder,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A table, arrays or images.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default the standard output.")] = None,
    force: Force = False,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a text table. By default that of the training table.")
    ] = None,
    plugins: Plugins = None,
    cache: Cache = True,
) -> None:
    """Write a finished run's predictions for new data as CSV."""

    if out:
        check_target(out, force)
    configure_cache(cache)
    columns = _read_run(folder, plugins).predict(data, encoding)
    for line in columns.counts.describe():
        typer.echo(line, err=True)
    if out is None:
        _write_to_stdout(columns)
        return
    with replacing(out) as file:
        write_csv(file, columns)
    typer.echo(f"wrote {len(next(iter(columns.values()))):,} rows to {out}", err=True)


def _write_to_stdout(columns: Mapping[str, Any]) -> None:
    """If a write fails, a file that the output is redirected to is cut back to its earlier size."""
    try:
        descriptor = sys.stdout.fileno()
    except io.UnsupportedOperation:
        write_csv(sys.stdout.buffer, columns)
        return
    status = os.fstat(descriptor)
    try:
        # Unlike those of sys.stdout, this file's buffered bytes are not written again at exit.
        with open(descriptor, "wb", closefd=False) as file:
            write_csv(file, columns)
    except BrokenPipeError:
        raise
    except OSError as error:
        if stat.S_ISREG(status.st_mode):
            with suppress(OSError):
                os.ftruncate(descriptor, status.st_size)
                os.lseek(descriptor, status.st_size, os.SEEK_SET)
        raise RunError(f"cannot write the predictions: {error.strerror}; free some space") from error


def export(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default DIR/model.jax.")] = None,
    force: Force = False,
    plugins: Plugins = None,
) -> None:
    """Save a finished run as a function that JAX alone can call, on any number of rows."""

    if out:
        check_target(out, force)
    function, out = exported(_read_run(folder, plugins)), out or folder / EXPORT
    content = bytes(function.serialize())
    # Exporting a run again gives the same bytes. Any other file at the default path may be the user's.
    if not (out.is_file() and out.read_bytes() == content):
        check_target(out, force)
    write(out, content)
    typer.echo(usage(function, out))
