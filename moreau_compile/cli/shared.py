"""What the commands share: their options, their exit statuses, and how they read a spec."""

import errno
import gc
import io
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from moreau_compile.errors import RunError, SpecError, first_line
from moreau_compile.runs.interrupts import Interrupted
lazy from moreau_compile.cli.runtime import use_precision
lazy from moreau_compile.graph.graph import Graph
lazy from moreau_compile.loading import load
lazy from moreau_compile.plugins import load_plugin
lazy from moreau_compile.spec.overrides import parse_override

FAILED, BAD_INPUT = 1, 2

Spec = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML spec.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a finished run.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change the spec, as in train.epochs=2.")
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="Run a Python file that registers ops, rules or solvers."),
]
Cache = Annotated[
    bool, typer.Option(envvar="MOREAU_COMPILE_CACHE", help="Keep compiled code for later commands to reuse.")
]


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with our errors as a message and an exit status."""

    @wraps(command)
    def reported(**arguments: Any) -> None:
        # The standard error already escapes what its encoding lacks, such as φ in cp1252.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return command(**arguments)
        except SpecError as error:
            message, status = str(error), BAD_INPUT
        except RunError as error:
            message, status = str(error), FAILED
        except Interrupted as interruption:
            message, status = str(interruption), 128 + interruption.signal_number
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            # Closing discards the buffered output, whose flush would fail again at exit.
            with suppress(OSError):
                sys.stdout.close()
            message, status = f"cannot write the output: {error.strerror}; free some space", FAILED
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
                raise
            message, status = f"out of memory: {first_line(error)}; use a smaller batch_size or model", FAILED
        typer.echo(message, err=True)
        raise typer.Exit(status)

    return reported


def load_plugins(plugins: Sequence[Path] | None) -> None:

    for plugin in plugins or ():
        load_plugin(plugin)


def parsed(overrides: Sequence[str] | None) -> dict[str, Any]:
    """In order, so that the last to set a key wins even over an earlier one's parent."""

    changes: dict[str, Any] = {}
    for key, value in map(parse_override, overrides or ()):
        changes.pop(key, None)
        changes[key] = value
    return changes


def read_graph(spec: Path, overrides: Sequence[str] | None, plugins: Sequence[Path] | None) -> Graph:
    # Importing makes many objects that all stay alive. Searching them for garbage would add a fifth to `check`.
    gc.disable()
    try:
        load_plugins(plugins)
        graph = load(spec, parsed(overrides))
    finally:
        gc.freeze()
        gc.enable()
    use_precision(graph)
    return graph
