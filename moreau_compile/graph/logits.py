"""Refuses probabilities as the input of a loss that takes logits."""

from moreau_compile.errors import SpecError
from moreau_compile.expressions.syntax import Operation, parse
from moreau_compile.graph.scope import Placed, Scope
from moreau_compile.ops.activations import Identity, Sigmoid, Softmax
from moreau_compile.ops.cross_entropy import BinaryCrossEntropy, CrossEntropy
from moreau_compile.ops.expr import Expr
from moreau_compile.ops.wiring import Add


def validate_logits(scope: Scope, loss: Placed) -> None:
    """Raise `SpecError` if `loss` is a cross-entropy whose first input is the output of a sigmoid or a softmax."""
    op = loss.declaration.op
    if isinstance(op, CrossEntropy | BinaryCrossEntropy) and (source := _find_probabilities(scope, loss.reads[0])):
        name, function = source
        raise SpecError(
            f"{op.label} takes logits, but reads the probabilities from the {function} of node '{name}'",
            f"remove the {function}, which the loss applies itself, or let the loss read the logits with `from`",
        )


def _find_probabilities(scope: Scope, name: str) -> tuple[str, str] | None:
    """Return the node and the function whose probabilities reach `name` through data-movement ops, if any do."""
    pending, visited = [(scope, name)], set()
    while pending:
        scope, name = pending.pop()
        home = scope.home_of(name)
        if home is None or name not in home.placed or (home, name) in visited:
            continue
        visited.add((home, name))
        node = home.placed[name]
        op = node.declaration.op
        if isinstance(last := getattr(op, "activation", op), Sigmoid | Softmax):
            return name, last.label
        if isinstance(op, Expr):
            tree = parse(op.expr)
            while isinstance(tree, Operation) and tree.name in ("clip", "index", "pos", "transpose"):
                tree = tree.operands[0]
            match tree:
                case Operation("sigmoid" | "softmax" as function):
                    return name, function
                case Operation("truediv", (1, Operation("add", (1, Operation("exp")) | (Operation("exp"), 1)))):
                    return name, "sigmoid"
            if isinstance(tree, str) and tree not in op.weights:
                sources = dict(
                    zip(("x", *op.list_input_names(node.context)), node.reads[:1] + node.reads, strict=False)
                )
                pending += [(home, sources[tree])] if tree in sources else []
        elif node.body:
            pending.append((node.body, str(node.body.last)))
        elif isinstance(op, Identity) or (op.structure.wiring and not isinstance(op, Add)):
            pending += [(home, source) for source in node.reads]
    return None
