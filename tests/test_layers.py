"""Each part of the package imports only from the layers beneath it."""

import ast
from pathlib import Path

import networkx as nx
import pytest

import moreau_compile as mc

PACKAGE = Path(mc.__file__).parent
FOUNDATIONS = ["errors", "structure", "expressions", "settings", "arrays"]

# A part may import those that it names here, and whatever they may import.
BENEATH = {
    "errors": [],
    "masks": ["errors"],
    "structure": ["masks"],
    "expressions": ["masks"],
    "settings": ["expressions"],
    "arrays": ["structure"],
    "solvers": FOUNDATIONS,
    "rules": ["solvers"],
    "ops": ["solvers"],
    "graph": ["ops", "rules"],
    "plugins": ["graph"],
    "spec": ["graph"],
    "compiler": ["graph"],
    "data": ["graph"],
    "training": ["compiler", "data"],
    "report": ["training", "spec"],
    "loading": ["spec", "training"],
    "program": ["report"],
    "runs": ["loading", "program", "plugins"],
    "cli": ["runs"],
    "__main__": ["cli"],
    "__init__": ["runs"],
}
LAYERS = nx.DiGraph(BENEATH)


def imported_by(part):
    """Every dotted name that the part's files import, in functions too."""
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


def test_every_part_has_a_layer_and_the_layers_have_no_cycle():
    assert {file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")} == set(BENEATH)
    assert nx.is_directed_acyclic_graph(LAYERS)


@pytest.mark.parametrize("part", BENEATH)
def test_a_part_imports_only_from_beneath_and_nothing_private_to_jax(part):
    names = list(imported_by(part))
    parts = {name.split(".")[1] for name in names if name.startswith("moreau_compile.")} & BENEATH.keys()
    assert parts <= {part} | nx.descendants(LAYERS, part)
    assert not [name for name in names if name.startswith("jax._")]
