"""A graph compiler for back-propagation by gradients, Moreau gradients and regularised inverses."""

# The imports are lazy so that `moreau-compile --help` does not load JAX.
lazy import moreau_compile.ops as ops
lazy from moreau_compile.errors import RunError, SpecError
lazy from moreau_compile.graph.graph import Graph
lazy from moreau_compile.graph.node import Node
lazy from moreau_compile.graph.scan import Scan
lazy from moreau_compile.loading import dumps, load, loads
lazy from moreau_compile.ops import Op
lazy from moreau_compile.plugins import register
lazy from moreau_compile.program import Program, compile
lazy from moreau_compile.rules import GBP, IBP, MBP, Block, Rule
lazy from moreau_compile.rules.envelope import moreau_envelope, moreau_grad
lazy from moreau_compile.runs.finished import load_run
lazy from moreau_compile.runs.run import run
lazy from moreau_compile.runs.sweep import sweep
lazy from moreau_compile.solvers import Solver
lazy from moreau_compile.structure import Structure

__all__ = [
    "GBP", "IBP", "MBP", "Block", "Graph", "Node", "Op", "Program", "Rule", "RunError", "Scan", "Solver", "SpecError",
    "Structure", "compile", "dumps", "load", "load_run", "loads", "moreau_envelope", "moreau_grad", "ops", "register",
    "run", "sweep",
]  # fmt: skip
