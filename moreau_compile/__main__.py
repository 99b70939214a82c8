"""`python -m moreau_compile` is `moreau-compile`."""

from moreau_compile.cli.app import app

app(prog_name="moreau-compile")
