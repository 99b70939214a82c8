"""The functions φ that a node can compute, and the objectives. Each class's fields are its keys in a spec."""

from moreau_compile.ops.activations import (
    Abs,
    Elu,
    Gelu,
    HardTanh,
    Identity,
    LeakyRelu,
    LogSoftmax,
    Relu,
    Relu6,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Tanh,
)
from moreau_compile.ops.attention import Attention
from moreau_compile.ops.base import OPS, Context, Op
from moreau_compile.ops.conv import Conv
from moreau_compile.ops.cross_entropy import BinaryCrossEntropy, CrossEntropy
from moreau_compile.ops.dense import Dense
from moreau_compile.ops.embedding import Embedding, Position
from moreau_compile.ops.expr import Expr
from moreau_compile.ops.function import Function
from moreau_compile.ops.losses import AbsoluteError, Hinge, Huber, SquaredError
from moreau_compile.ops.normalization import BatchNorm, LayerNorm
from moreau_compile.ops.ode import ODE
from moreau_compile.ops.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from moreau_compile.ops.recurrent import GRU, LSTM, RNN
from moreau_compile.ops.wiring import Add, Concat, Dropout, Flatten, Multiply, Reshape, Slice, Transpose

__all__ = [
    "GRU", "LSTM", "ODE", "OPS", "RNN", "Abs", "AbsoluteError", "Add", "Attention", "AvgPool", "BatchNorm",
    "BinaryCrossEntropy", "Concat", "Context", "Conv", "CrossEntropy", "Dense", "Dropout", "Elu", "Embedding", "Expr",
    "Flatten", "Function", "Gelu", "GlobalAvgPool", "GlobalMaxPool", "HardTanh", "Hinge", "Huber", "Identity",
    "LayerNorm", "LeakyRelu", "LogSoftmax", "MaxPool", "Multiply", "Op", "Position", "Relu", "Relu6", "Reshape",
    "Sigmoid", "Silu", "Slice", "Softmax", "Softplus", "SquaredError", "Tanh", "Transpose",
]  # fmt: skip


def __getattr__(name: str) -> type[Op]:
    """Any other registered op, by the name of its class."""
    for kind in OPS.values():
        if kind.__name__ == name:
            return kind
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
