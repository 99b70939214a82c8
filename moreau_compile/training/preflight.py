"""The errors of a run that follow from its spec alone, found without reading data or compiling."""

from moreau_compile.compiler.lowering import Lowering
from moreau_compile.data import Arrays, Npy, Npz, Source
from moreau_compile.errors import Faults
from moreau_compile.graph.graph import Graph
from moreau_compile.training.course import optimizer_of, train_of, validate_batching, validate_early_stopping
from moreau_compile.training.metrics import list_possible_metrics, validate_monitor
from moreau_compile.training.step import Stepper


def validate_run_settings(graph: Graph, lowering: Lowering) -> None:
    """Raise one `SpecError` with every conflict between the graph and its `data`, `optimizer` and `train` sections.

    Args:
        graph: A loaded spec. If it has inputs and no `data`, the data is assumed to be passed to `mc.run`.
        lowering: The lowering of `graph`.
    """
    faults, train = Faults(), train_of(graph)
    with faults.catch():
        Stepper(lowering, optimizer_of(graph))
    with faults.catch():
        validate_batching(graph, train.batch_size if graph.given else None)
    with faults.catch():
        validate_monitor(train.monitor, list_possible_metrics(graph, lowering.layout))
    with faults.catch():
        validate_early_stopping(train, _may_have_validation_rows(graph))
    faults.raise_any()


def _may_have_validation_rows(graph: Graph) -> bool:
    source = graph.sections.get("data")
    if not isinstance(source, Source):
        return bool(graph.given)
    return bool(source.validation) or isinstance(source, Arrays | Npy | Npz)
