"""Any JAX function, or a module of a neural network library, as a node."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from moreau_compile.arrays import named_leaves
from moreau_compile.errors import SpecError, first_line
from moreau_compile.ops.base import Context, Inputs, Op
from moreau_compile.ops.modules import is_linen_method, map_parameter_names, to_inference_mode
from moreau_compile.structure import PyTree, Structure, ValueType

_FOR_STATISTICS = "use a batch_norm node between two modules"
_FOR_RANDOMNESS = "if it is random, use a dropout node between two modules, or pass random=True and take `key`"
_FOR_NO_KEY = "note that `key` is None in evaluation"


def _call_module(template: Any, weights: PyTree, inputs: Inputs, keywords: dict[str, Any]) -> jax.Array:
    names = map_parameter_names(template)
    leaves = named_leaves(template) | {path: weights[name] for path, name in names.items()}
    module = jax.tree.unflatten(jax.tree.structure(template), leaves.values())
    output = module(*inputs, **keywords)
    # The change would be lost after each call: statistics would never move, and every mask would be the same.
    for path, leaf in named_leaves(module).items():
        if leaf is not leaves.get(path):
            remedy = f"if it keeps batch statistics, {_FOR_STATISTICS}; {_FOR_RANDOMNESS}"
            raise SpecError(f"calling the module changes its '{path}'", remedy)
    return output


class Function(Op):
    """A function of one example, in one of three forms.

    `Function(apply, init)` calls `apply(weights, *inputs)`. `init` is the weights themselves, `init(key)` or
    `init(key, *inputs)`. A Flax Linen module, which has both methods, may be passed alone. Only its `params`
    collection is trained.

    `Function(module)` calls an Equinox or Flax NNX module, whose parameters are the weights. A call may not
    change the module, as NNX's batch norm and dropout do while training.

    `Function(function)` calls `function(*inputs)` and has no weights.

    With `random=True` the function also receives `key=`, which is None in evaluation. An Equinox module is
    evaluated in inference mode.

    Masks are tracked through the function. With `keeps_positions` it receives `mask=` and leaves the padding out
    itself. The value says whether the first axis of its output holds the positions.
    """

    arity: ClassVar[tuple[int, int | None]] = (0, None)
    takes_integers: ClassVar[bool] = True

    apply: Callable[..., Any]
    init: Any = None
    random: bool = False
    keeps_positions: bool | None = None
    trains_all_collections: bool = False
    """Set for a run of release 0.1.0, whose weights include a Linen module's other collections."""

    def __init__(self, apply: Any, init: Any = None, **settings: Any) -> None:
        if init is None and hasattr(apply, "init") and hasattr(apply, "apply"):
            apply, init = apply.apply, apply.init
        super().__init__(apply=apply, init=init, **settings)

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        if self.init is None:
            leaves = named_leaves(self.apply)
            weights = {name: leaves[name] for name in map_parameter_names(self.apply).values()}
        else:
            weights = self._initialize_variables(key, context.types, context.dtype)
        if "batch_stats" in (weights if isinstance(weights, Mapping) else ()):
            raise SpecError("the module keeps batch statistics", _FOR_STATISTICS)
        if self.is_linen and not self.trains_all_collections:
            weights = {name: collection for name, collection in weights.items() if name == "params"}
        # A copy, because a training loop may donate the weights.
        return jax.tree.map(lambda leaf: jnp.array(leaf, context.dtype), weights)

    def _initialize_variables(self, key: jax.Array, types: tuple[ValueType, ...], dtype: Any) -> PyTree:
        if not callable(self.init):
            return self.init
        inputs = [jnp.zeros(kind.shape, kind.dtype(dtype)) for kind in types] if self._init_takes_inputs() else []
        return self.init(key, *inputs)

    @property
    def is_linen(self) -> bool:
        return self.init is not None and (is_linen_method(self.apply) or is_linen_method(self.init))

    @cached_property
    def _get_constants(self) -> Callable[[tuple[ValueType, ...], Any], dict[str, PyTree]]:
        """A memoized function from input types and a dtype to a Linen module's collections other than `params`.

        They are not saved with a run, so they depend neither on its seed nor on JAX's global precision.
        """

        def initialize_constants(types: tuple[ValueType, ...], dtype: Any) -> dict[str, PyTree]:
            variables = self._initialize_variables(jax.random.key(0), types, dtype)
            return {name: collection for name, collection in variables.items() if name != "params"}

        @cache
        def get_constants(types: tuple[ValueType, ...], dtype: Any) -> dict[str, PyTree]:
            with jax.enable_x64(dtype == "float64"):
                traced = jax.jit(partial(initialize_constants, types, dtype)).trace()
                return jax.device_get(traced.lower().compile()()) if traced.out_info else {}

        return get_constants

    def _init_takes_inputs(self) -> bool:
        later = list(inspect.signature(self.init).parameters.values())[1:]
        return any(p.kind is p.VAR_POSITIONAL or (p.default is p.empty and p.kind is not p.VAR_KEYWORD) for p in later)

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        keywords = {"key": context.key if context.training else None} if self.random else {}
        keywords |= {} if self.keeps_positions is None else {"mask": context.mask}
        try:
            if self.init is None:
                module = to_inference_mode(self.apply) if self.random and not context.training else self.apply
                return _call_module(module, weights, inputs, keywords)
            if self.is_linen:
                weights = self._get_constants(context.types, context.dtype) | weights
            return self.apply(weights, *inputs, **keywords)
        except TypeError, ValueError, IndexError:
            # These speak of shapes, and the graph reports them with the shapes that the node reads.
            raise
        except Exception as error:
            cause = f"the function raised {type(error).__name__}: {first_line(error)}"
            raise SpecError(cause, f"fix it there; {_FOR_NO_KEY if self.random else _FOR_RANDOMNESS}") from error

    def written(self) -> Any:
        raise SpecError("a Function node holds code, which a spec never does", "make it an op with mc.register")

    @property
    def structure(self) -> Structure:
        return Structure(random=self.random, keeps_positions=self.keeps_positions)
