"""Lets specs name a user's own ops, rules and solvers."""

import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moreau_compile.errors import Fault, SpecError, first_line
from moreau_compile.graph.scan import Scan
from moreau_compile.ops import Op
from moreau_compile.rules import RULES, Rule
from moreau_compile.settings import Registry
from moreau_compile.solvers import SOLVERS, Solver

# The graph adds `scan` to the ops, so it is reached through there: that name is then seen to be taken.
_REGISTRIES: dict[type, Registry[Any]] = {Op: Scan.registry, Rule: RULES, Solver: SOLVERS}


def register[Class: type](name: str) -> Callable[[Class], Class]:
    """A class decorator that gives a subclass of `Op`, `Rule` or `Solver` its name in specs."""
    if not isinstance(name, str):
        raise SpecError("register needs a name", 'write @mc.register("name")')

    def enter(member: Class) -> Class:
        if isinstance(member, type) and issubclass(member, Solver) and name.lower() in ("auto", "factored"):
            raise SpecError(f"the solver '{name}' already means a choice of the planner", "choose another name")
        for base, registry in _REGISTRIES.items():
            if isinstance(member, type) and issubclass(member, base):
                registry.add(name)(member)
                return member
        raise SpecError(f"'{name}' is not an op, a rule or a solver", "subclass mc.Op, mc.Rule or mc.Solver")

    return enter


def load_plugin(path: str | Path) -> None:
    """Run a Python file for the sake of what it registers."""
    file = Path(path).resolve()
    name = f"moreau_plugin_{zlib.crc32(bytes(file)):x}"
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise SpecError(f"the plugin '{path}' is not a Python file", "give the path of a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{path}:{lines[-1] if lines else getattr(error, 'lineno', 1)}"
        cause = f"the plugin raised {type(error).__name__}: {first_line(error)}"
        raise SpecError(faults=[Fault(cause, "mend it there", place=place)]) from error
