"""Resolves ambiguous window sizes to squares, where an input with two axes is known to be an image."""

from typing import Any

from moreau_compile.graph.node import Node
from moreau_compile.graph.scan import Scan
from moreau_compile.ops.windows import ScalarSize


def assume_images(node: Node, defaults_only: bool = False) -> Node:
    """Return `node` with each window size that is one number replaced by [height, width].

    Args:
        node: Any node. The body of a scan is converted too.
        defaults_only: Whether to leave the sizes that the spec gives, and convert only those that it omits.
    """
    skipped = node.op.model_fields_set if defaults_only else ()
    changes: dict[str, Any] = {
        key: tuple(value) for key, value in node.op if isinstance(value, ScalarSize) and key not in skipped
    }
    if isinstance(node.op, Scan):
        changes["body"] = tuple(assume_images(inner, defaults_only) for inner in node.op.body)
    return node.model_copy(update={"op": node.op.model_copy(update=changes)}) if changes else node
