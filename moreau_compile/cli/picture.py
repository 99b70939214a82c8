"""The picture that `explain --picture` saves."""

from pathlib import Path

from moreau_compile.cli.finished import check_target
from moreau_compile.compiler.lowering import Lowering
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.report.drawing import saved, styled
from moreau_compile.report.explain import USUAL_BATCH
from moreau_compile.report.graph_picture import graph_picture
from moreau_compile.runs.files import write
from moreau_compile.training.course import train_of


def save_picture(path: Path, force: bool, graph: Graph, lowering: Lowering, batch_size: int | None) -> None:
    if (kind := path.suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise SpecError(f"cannot tell what kind of picture {path} is", "end its name with .png, .svg or .pdf")
    check_target(path, force)
    size = batch_size or train_of(graph).batch_size or (USUAL_BATCH if graph.given else 1)
    with styled():
        write(path, saved(graph_picture(graph, lowering, size), kind))
