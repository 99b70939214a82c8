"""Minimisers and linear solves. Nothing here knows about graphs or rules."""

from moreau_compile.solvers.cg import ConjugateGradients
from moreau_compile.solvers.gd import GradientDescent
from moreau_compile.solvers.lbfgs import LBFGS
from moreau_compile.solvers.loop import SOLVERS, Solver, minimise
from moreau_compile.solvers.newton import Newton
from moreau_compile.solvers.problem import Iterate, Problem, Report

__all__ = [
    "LBFGS",
    "SOLVERS",
    "ConjugateGradients",
    "GradientDescent",
    "Iterate",
    "Newton",
    "Problem",
    "Report",
    "Solver",
    "minimise",
]
