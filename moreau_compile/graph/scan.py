"""The loop construct: a body of ordinary nodes, repeated."""

from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from moreau_compile.errors import SpecError
from moreau_compile.graph.node import Node, read_nodes
from moreau_compile.ops.base import OPS, Op
from moreau_compile.ops.recurrence import Output
from moreau_compile.settings import Count, Names, Shape

CARRY = "carry"


@OPS.add("scan")
class Scan(Op):
    """Each step's last node becomes the next step's `carry`, which starts as the node in `from`.

    The body's first node reads `carry` by default. Inside the body, a name in `along` means one position of that
    sequence, and any other earlier node or input means its whole value.
    """

    arity: ClassVar[tuple[int, int | None]] = (0, None)

    body: Annotated[tuple[Node, ...], BeforeValidator(read_nodes)]
    length: Count | None = None
    along: Names = ()
    carry_shape: Shape | None = None
    """Start from zeros of this shape, and not from a node."""
    shared: bool = True
    """If false each step has its own weights, stacked along their first axis."""
    output: Output = "last"
    reverse: bool = False

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if not (self.length or self.along):
            raise SpecError("'length' is missing", "give the number of steps, or a sequence to run `along`")
        return self

    def reads(self) -> tuple[str, ...]:
        return self.along

    def outer_names(self) -> list[str]:
        """The names that the body reads from outside itself."""
        own = {CARRY, *(node.name for node in self.body)}
        nested = [name for node in self.body if isinstance(node.op, Scan) for name in node.op.outer_names()]
        direct = [name for node in self.body for name in (*node.sources, *filter(None, [node.tied_to]))]
        return [name for name in dict.fromkeys(direct + nested) if name not in own]
