"""The list of commands."""

import typer

from moreau_compile.cli.finished import export, predict
from moreau_compile.cli.init import init
from moreau_compile.cli.run import run
from moreau_compile.cli.shared import reporting
from moreau_compile.cli.specs import check, explain, schema
from moreau_compile.cli.sweep import sweep

app = typer.Typer(
    help="Compile a graph with a back-propagation rule for each node, and train it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (init, run, check, explain, sweep, predict, export, schema):
    app.command()(reporting(command))
