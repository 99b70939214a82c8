"""The grammar of expressions: a small part of Python's, with constants folded as the text is parsed."""

import ast
import keyword
import math
import operator
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moreau_compile.errors import SpecError, retype, suggest

MAX_LENGTH = 10_000
MAX_DEPTH = 200

NAMED_NUMBERS = {"pi": math.pi, "e": math.e}
OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.USub: "neg", ast.UAdd: "pos",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_ONE_ARGUMENT = (
    "abs acos asin atan cos cosh cumsum diff erf exp expm1 floor gelu log log1p logsumexp norm relu sigmoid sign "
    "silu sin sinh softmax softplus sqrt square tan tanh transpose"
)
FUNCTIONS: dict[str, tuple[int, ...]] = dict.fromkeys(_ONE_ARGUMENT.split(), (1,)) | {
    "atan2": (2,), "dot": (2,), "clip": (3,), "where": (3,),
    "max": (1, 2), "min": (1, 2), "mean": (1, 2), "sum": (1, 2), "concat": tuple(range(1, 65)),
}  # fmt: skip
"""Each function's name and how many arguments it may take."""

_WHAT_IS_ALLOWED = "use numbers, names, + - * / ** @, comparisons, lists, constant indices and the listed functions"


@dataclass(frozen=True)
class Operation:
    """An operator, a function, `list` or `index`, applied to its operands."""

    name: str
    operands: tuple[Tree, ...]
    index: Any = None


Tree = float | str | Operation
"""A parsed expression: a number, a name or an operation."""


@lru_cache(maxsize=4096)
def parse(text: str) -> Tree:
    if len(text) > MAX_LENGTH:
        raise SpecError(f"the expression is past the limit of {MAX_LENGTH} characters", "split it over several nodes")
    line = " ".join(re.sub(r"#.*", "", text).split())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line, mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        reserved = next(filter(keyword.iskeyword, re.findall(r"\w+", line)), None)
        remedy = f"'{reserved}' is a reserved word, so choose another name" if reserved else _WHAT_IS_ALLOWED
        raise SpecError(f"'{line[:80]}' is not a valid expression", retype(line) or remedy) from None
    # Python normalises names, which would turn a constant's µ or ϕ into another letter.
    encoded = line.encode()
    for name in ast.walk(tree):
        if isinstance(name, ast.Name):
            name.id = encoded[name.col_offset : name.end_col_offset].decode()
    return _convert(tree, 0)


def _convert(node: ast.expr, depth: int) -> Tree:
    if depth > MAX_DEPTH:
        raise SpecError(f"the expression nests past the limit of {MAX_DEPTH} levels", "split it over several nodes")

    def applied(name: str, *operands: ast.expr, index: Any = None) -> Tree:
        return _folded(Operation(name, tuple([_convert(operand, depth + 1) for operand in operands]), index))

    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return _finite(lambda: number)
        case ast.Name(id=name):
            return name
        case ast.BinOp(op=ast.BitXor()):
            raise SpecError("'^' is not a power here", "write ** instead")
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in OPERATORS:
            return applied(OPERATORS[type(kind)], left, right)
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return applied(OPERATORS[type(sign)], operand)
        case ast.List(items) if items:
            return applied("list", *items)
        case ast.Subscript(value, index):
            return applied("index", value, index=_index(index, depth + 1))
        case ast.Call(ast.Name(id=name), arguments, []):
            if name not in FUNCTIONS:
                raise SpecError(f"unknown function '{name}'", suggest(name, FUNCTIONS))
            if len(arguments) not in FUNCTIONS[name]:
                counts = " or ".join(map(str, FUNCTIONS[name][:3]))
                raise SpecError(f"{name} was given {len(arguments)} arguments", f"give it {counts}")
            return applied(name, *arguments)
    try:
        part = ast.unparse(node)[:80]
    except RecursionError, ValueError:
        part = type(node).__name__
    raise SpecError(f"'{part}' is not allowed in an expression", _WHAT_IS_ALLOWED)


def _index(node: ast.expr | None, depth: int) -> Any:
    match node:
        case None | ast.Constant(value=None):
            return None
        case ast.Constant(value=value) if value is Ellipsis:
            return ...
        case ast.Tuple(parts):
            return tuple([_index(part, depth + 1) for part in parts])
        case ast.Slice(start, stop, step):
            return slice(*[_index(part, depth + 1) for part in (start, stop, step)])
    position = _convert(node, depth + 1)
    if not isinstance(position, float) or not position.is_integer():
        raise SpecError("an index is not a whole number", "write it out, as in x[0]")
    return int(position)


def _folded(operation: Operation) -> Tree:
    """Constants are floats, so that `9**9**9` overflows at once and no huge integer is ever built."""
    known: dict[str, Any] = {"abs": abs, "max": lambda *both: max(both), "min": lambda *both: min(both)}
    known |= {"matmul": None, "index": None, "concat": None}
    function = known.get(operation.name, getattr(operator, operation.name, getattr(math, operation.name, None)))
    if function is None or not all(isinstance(operand, float) for operand in operation.operands):
        return operation
    return _finite(lambda: function(*operation.operands))


def _finite(compute: Callable[[], Any]) -> float:
    try:
        value = float(compute())
    except ArithmeticError, ValueError, TypeError:
        value = math.nan
    if not math.isfinite(value):
        raise SpecError("a constant in the expression is too large or undefined", "keep constants finite and real")
    return value


def names_in(tree: Tree) -> tuple[str, ...]:
    if isinstance(tree, Operation):
        return tuple(dict.fromkeys([name for operand in tree.operands for name in names_in(operand)]))
    return (tree,) if isinstance(tree, str) else ()


def substitute(tree: Tree, constants: Mapping[str, Any]) -> Tree:
    """The tree with its scalar constants filled in and folded."""
    if isinstance(tree, Operation):
        return _folded(Operation(tree.name, tuple([substitute(part, constants) for part in tree.operands]), tree.index))
    return constants[tree] if isinstance(tree, str) and isinstance(constants.get(tree), float) else tree


def constant_value(text: str, constants: Mapping[str, Any]) -> float:
    known = NAMED_NUMBERS | dict(constants)
    value = substitute(parse(text), known)
    if not isinstance(value, float):
        named = f", or a constant ({', '.join(constants)})" if constants else ""
        raise SpecError(f"'{text[:80]}' is not a number", f"write one, such as 0.5, 1e-3 or 1/500{named}")
    return value


def degree(tree: Tree, variables: Collection[str]) -> int:
    """0 if the tree does not read `variables`, 1 if it is plainly affine in them, and otherwise 2."""
    if not isinstance(tree, Operation):
        return int(tree in variables)
    degrees = [degree(operand, variables) for operand in tree.operands]
    if tree.name in ("add", "sub", "neg", "pos", "list", "index", "sum", "mean", "concat", "transpose"):
        return max(degrees)
    if tree.name in ("mul", "matmul", "dot") or (tree.name == "truediv" and not degrees[1]):
        return min(sum(degrees), 2)
    return 2 * any(degrees)
