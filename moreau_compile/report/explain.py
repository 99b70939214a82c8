"""The plan as a table: how each block of each node is computed, why, and at what cost."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import jax
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moreau_compile.compiler.layout import Step
from moreau_compile.compiler.linear_solves import choose_linear_solve
from moreau_compile.compiler.lowering import Lowering
from moreau_compile.compiler.plan import Choice, Plan
from moreau_compile.graph.method import Backprop, Dual
from moreau_compile.graph.scope import Scope
from moreau_compile.masks.axes import format_masks
from moreau_compile.ops.conv import Conv
from moreau_compile.ops.convolution import formulation
from moreau_compile.ops.wiring import MovePositions
from moreau_compile.rules import GBP, IterativeRule, Rule

USUAL_BATCH = 128
WIDTH = 130


class Row(NamedTuple):
    node: str
    op: str
    shape: str
    mask: str = ""
    """The mask of each axis of the output, or for a term those of its first input."""
    block: str = ""
    """`states` or `weights`; empty for a node with nothing to solve."""
    rule: str = ""
    solver: str = ""
    cost: str = ""
    reason: str = ""


def rule_text(rule: Rule) -> str:
    """Its name, with the settings that differ from the defaults."""
    changed = [(name, getattr(rule, name), field.default) for name, field in type(rule).model_fields.items()]
    return " ".join([rule.label, *(f"{name}={value}" for name, value, default in changed if value != default)])


def written_ops(scope: Scope, prefix: str = "") -> dict[str, str]:
    """Each node's op as the user wrote it, by label. A short form's steps hold the compiler's own ops."""
    ops = {}
    for name, node in scope.placed.items():
        ops[prefix + name] = node.declaration.op.label
        ops |= written_ops(node.body, f"{prefix}{name}.") if node.body else {}
    return ops


def _unused_options(choice: Choice) -> list[str]:
    """A default rule reaches every node, also those that its options do not fit."""
    site, strategy = choice
    unused = {
        "refresh": getattr(site.rule, "refresh", None) and not strategy.first_kept,
        "factored": getattr(site.rule, "solver", "") == "factored" and strategy.name != "factored",
    }
    return [option for option, is_unused in unused.items() if is_unused]


def _row(head: Row, choice: Choice) -> Row:
    site, strategy = choice
    head = head._replace(block="states" if site.inputs else "weights", rule=rule_text(site.rule))
    if not isinstance(site.rule, GBP | IterativeRule):
        return head._replace(solver=strategy.name_at(site), reason="the rule's own solve, whose cost is not known")
    cost = strategy.cost(site)
    shown = f"{'≤ ' * strategy.iterates}{cost:.{2 if cost < 10 else 0}f}×"
    reasons = [strategy.reason, *(f"{option} has no effect here" for option in _unused_options(choice))]
    if isinstance(site.step.op, Conv) and not site.inputs:
        reasons.append(formulation((site.step.context.shape[2:] or (1,))[0]))
    return head._replace(solver=strategy.name_at(site), cost=shown, reason="; ".join(reasons))


def _head(step: Step, ops: Mapping[str, str]) -> Row:
    # An ode's running cost is a step of its own, labelled after its node.
    op = ops.get(step.label) or ops.get(step.label.rpartition(".")[0], step.op.label)
    shape = str(step.type) + "".join(f" ×{loop.length}" for loop in step.loops)
    label = step.key if step.key == f"{step.label}.start" else step.label
    if step.coefficient is not None:
        return Row(label, op, "()", next(filter(None, (format_masks(x.masks) for x in step.context.types)), ""))
    step_masks = [f"×{loop.mask}" for loop in step.loops if loop.mask]
    return Row(label, op, shape, " ".join([format_masks(step.type.masks), *step_masks]).strip())


def _rows_of(step: Step, head: Row, plan: Plan) -> list[Row]:
    choices = [*plan.states[step.key], *(choice for choice in plan.weights if choice.site.step is step)]
    found = [_row(head, choice) for choice in choices]
    if not plan.states[step.key] and type(step.states_rule) is not GBP:
        reason = f"{step.states_rule.label} has no effect: no trainable weight comes before this node"
        found.insert(0, head._replace(block="states", reason=reason))
    if step.weights_key and not plan.layout.trains(step.weights_key):
        found.append(head._replace(block="weights", reason="frozen"))
    elif step.weights_key and all(row.block != "weights" for row in found):
        partner = "its start" if step.weights_key == step.label else f"'{step.weights_key}'"
        found.append(head._replace(block="weights", reason=f"one subproblem with {partner}"))
    return found or [head._replace(reason="nothing to solve: no trainable weight comes before it")]


def rows(lowering: Lowering, batch_size: int, ops: Mapping[str, str] | None = None) -> list[Row]:
    """A row for each block of each node, in the order of the forward pass. `ops` is from `written_ops`."""
    plan = lowering.plan(batch_size)
    steps = [step for step in plan.layout.steps if not step.reads_weight]
    # A loop's start and readout, and the steps that move valid positions, are the compiler's own data-movement ops.
    moves = {step.label: step for step in steps if isinstance(step.op, MovePositions)}
    loops = {step.label for step in steps if step.key != step.label} - moves.keys()
    shown = [step for step in steps if step.weights_key or not (step.label in loops and step.op.structure.wiring)]
    shown = [step for step in shown if not isinstance(step.op, MovePositions)]
    heads = [_head(step if step.key == step.label else moves.get(step.label, step), ops or {}) for step in shown]
    if not isinstance(lowering.method.oracle, Backprop):
        return heads
    return [row for step, head in zip(shown, heads, strict=True) for row in _rows_of(step, head, plan)]


def _oracle_line(lowering: Lowering, batch_size: int, trained: int) -> str:
    oracle = lowering.method.oracle
    if isinstance(oracle, Backprop):
        return "Cost is in operations, relative to gbp on the same block; ≤ marks an iteration at its cap."
    if isinstance(oracle, Dual):
        solve, reason = choose_linear_solve(lowering.plan(batch_size), oracle.linear_solver, trained)
        return f"Node rules have no effect. Each Gauss–Newton iteration is solved by {solve} ({reason})."
    return "A solver runs on the whole graph, at one backprop an iteration. Node rules have no effect."


def explain(lowering: Lowering, ops: Mapping[str, str], batch_size: int | None) -> str:
    layout, method = lowering.layout, lowering.method
    size = batch_size or (USUAL_BATCH if layout.inputs else 1)
    owned = layout.by_owner(lowering.shapes)
    trained = sum(leaf.size for key, own in owned.items() if layout.trains(key) for leaf in jax.tree.leaves(own))
    found = rows(lowering, size, ops)
    columns = [name for name in Row._fields if any(getattr(row, name) for row in found)]
    table, last = Table(box=None, pad_edge=False), None
    for name in columns:
        table.add_column(name, overflow="fold", justify="right" if name == "cost" else "left")
    for row in found:
        shown = row._replace(node="", op="", shape="", mask="") if row[:3] == last else row
        table.add_row(*(Text(getattr(shown, name)) for name in columns))
        last = row[:3]
    text = io.StringIO()
    Console(file=text, width=WIDTH, color_system=None, force_jupyter=False).print(table)
    title = f"{method.name}: {trained:,} trainable weights, {method.dtype}, batch {size}"
    lines = [f"{title}, oracle {method.oracle.label}, alpha {method.alpha}", "", *text.getvalue().splitlines(), ""]
    return "\n".join([*map(str.rstrip, lines), _oracle_line(lowering, size, trained)])
