"""The `init` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from moreau_compile.cli.shared import parsed
from moreau_compile.errors import RunError, SpecError
lazy from moreau_compile.runs.starter import build_starter


def init(
    spec: Annotated[Path, typer.Argument(metavar="[FILE]", help="The spec to write.")] = Path("spec.yaml"),
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="A table, or a directory of images.")] = None,
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The table's column to predict.")] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="digits, classification, regression, images, sequences or control."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read the table, as in data.encoding=cp1252."),
    ] = None,
) -> None:
    """Write a starter spec: for your own data, or with no arguments for handwritten digits."""
    text, notes = build_starter(spec, template, data, target, parsed(overrides))
    _create_file(spec, text)
    for note in notes:
        typer.echo(note, err=True)
    advice = "" if target is None else "; its `data` section is a guess, so read it"
    typer.echo(f"wrote {spec}{advice}\nnext: moreau-compile run {shlex.quote(str(spec))}")


def _create_file(path: Path, text: str) -> None:
    """Write a new file completely or not at all."""
    try:
        file = path.open("x", encoding="utf-8")
    except FileExistsError:
        raise SpecError(f"{path} exists", "name another file, as in `moreau-compile init other.yaml`") from None
    except OSError as error:
        raise SpecError(f"cannot write {path}: {error.strerror}", "name a file in a writable directory") from None
    try:
        with file:
            file.write(text)
    except OSError as error:
        path.unlink()
        raise RunError(f"cannot write {path}: {error.strerror}; free some space") from error
