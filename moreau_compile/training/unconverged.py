"""Finds the inner solves of a run that were meant to converge and ended far from their answer."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from moreau_compile.compiler.lowering import Lowering
from moreau_compile.compiler.oracles import ORACLE
from moreau_compile.graph.method import Direct
from moreau_compile.training.records import Record

MAX_RESIDUAL = 0.01


def find_unconverged_solves(records: Iterable[Record], lowering: Lowering) -> dict[str, dict[str, Any]]:
    """Return, by block, the worst `residual` above `MAX_RESIDUAL` and the `step` of the first record that has one.

    Args:
        records: The records of metrics.jsonl, in order.
        lowering: Tells which solvers run to convergence. The others stop early because the spec says so.
    """
    method, names = lowering.method, lowering.plan(1).converging_sites
    # `alpha: auto` judges each step of the oracle by the cost itself.
    if isinstance(method.oracle, Direct) and method.oracle.runs_to_convergence and method.alpha != "auto":
        names |= {ORACLE}
    unconverged: dict[str, dict[str, Any]] = {}
    for record in records:
        for name, stats in record.get("solvers", {}).items():
            # A saved residual that was not finite is null.
            residual = math.inf if stats["residual"] is None or math.isnan(stats["residual"]) else stats["residual"]
            if name in names and residual > MAX_RESIDUAL:
                entry = unconverged.setdefault(name, {"step": record["step"], "residual": residual})
                entry["residual"] = max(entry["residual"], residual)
    return unconverged


def format_unconverged_solves(unconverged: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a warning for the result of `find_unconverged_solves`."""
    solves = [
        f"'{name}' (residual up to {entry['residual'] or math.inf:.2g}, first by step {entry['step']})"
        for name, entry in unconverged.items()
    ]
    return (
        f"warning: the inner solve of {', '.join(solves)} did not converge, so its directions may be far off; "
        "standardize the inputs, raise the rule's `iterations` or `damping`, lower its `scale` or alpha, "
        "or make an activation a node of its own"
    )
