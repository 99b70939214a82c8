"""What an op is: settings, weights, a forward function on one example, and a declared structure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp

from moreau_compile.errors import SpecError
from moreau_compile.masks.axes import MaskArrays, Masks, compute_validity, format_masks, get_source_sizes
from moreau_compile.settings import Named, Registry
from moreau_compile.structure import PyTree, Structure, ValueType

Inputs = Sequence[jax.Array]


@dataclass(frozen=True)
class Context:
    """What an op may know besides its weights and inputs. The last five are set only in `forward`."""

    names: tuple[str, ...]
    types: tuple[ValueType, ...]
    dtype: Any = "float32"
    constants: Mapping[str, Any] = field(default_factory=dict)
    training: bool = False
    key: Any = None
    """This example's random key, for an op that declares itself `random`."""
    mask_arrays: MaskArrays = field(default_factory=dict)
    """This example's mask inputs, from which the masks in `types` are computed."""
    real: Any = True
    """False for a row that only pads the batch."""
    buffers: PyTree = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first input."""
        return self.types[0].shape

    @property
    def masks(self) -> Masks:
        """The masks of the first input."""
        return self.types[0].masks

    @property
    def mask(self) -> jax.Array | None:
        """Which entries along the first axis are not padding, for the first input whose first axis is masked."""
        masks = [kind.masks[:1] for kind in self.types if any(kind.masks[:1])]
        return compute_validity(masks[0], self.mask_arrays) if masks else None

    @property
    def mask_sizes(self) -> dict[str, int]:
        """The length of each mask input that the inputs' masks are computed from, by name."""
        return get_source_sizes([mask for value_type in self.types for mask in value_type.masks])

    @property
    def mask_input_indices(self) -> list[int]:
        """The indices of the inputs that are themselves the mask of an input."""
        sources = self.mask_sizes
        return [index for index, name in enumerate(self.names) if name in sources]

    @property
    def counted_entries(self) -> jax.Array | None:
        """Which entries of the first input's last axis a reduction includes: the valid ones, or all if none is."""
        is_valid = compute_validity(self.masks[-1:], self.mask_arrays)
        return None if is_valid is None else is_valid | ~is_valid.any()

    def with_full_masks(self) -> Context:
        """Return the context of an example without padding, for tracing."""
        return replace(self, mask_arrays={name: jnp.ones(size, bool) for name, size in self.mask_sizes.items()})

    def without_labels(self) -> Context:
        """Return the context with None in place of each `Unbound` label."""
        return replace(self, types=tuple(x.with_masks(tuple(mask or None for mask in x.masks)) for x in self.types))

    def require(self, holds: bool, need: str, remedy: str = "reshape it, or read another node") -> None:
        """Refuse inputs for which a condition does not hold, naming them and their shapes."""
        if not holds:
            raise SpecError(f"needs {need}, but reads {self.describe()}", remedy)

    def describe(self) -> str:
        return " and ".join(
            f"'{name}' of shape {kind}" + (f" with the masks {format_masks(kind.masks)}" if any(kind.masks) else "")
            for name, kind in zip(self.names, self.types, strict=True)
        )


OPS: Registry[Op] = Registry("op", "op")


class Op(Named):
    """Subclass this with settings as fields, implement `forward`, and name it with `mc.register`."""

    registry: ClassVar[Registry[Op]] = OPS
    sibling_keys: ClassVar[tuple[str, ...]] = (
        "name", "from", "rules", "tie", "frozen", "rate", "mask", "target", "rule", "coefficient", "reduction",
    )  # fmt: skip
    arity: ClassVar[tuple[int, int | None]] = (1, 1)
    """The least and the most inputs, where None is no limit. A subclass may give one count for both."""
    takes_integers: ClassVar[bool] = False

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        super().__pydantic_init_subclass__(**keywords)
        match cast(Any, cls.arity):
            case int(count) if count >= 0:
                cls.arity = (count, count)
            case (int(least), int() | None as most) if 0 <= least <= (least if most is None else most):
                cls.arity = (least, most)
            case arity:
                raise SpecError(f"{cls.__name__}.arity is {arity!r}", "give a count, or a pair such as (1, None)")

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        """φ on one example."""
        raise NotImplementedError

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        return {}

    def check(self, context: Context) -> None:
        """Raise `SpecError` for inputs that do not fit."""

    @property
    def structure(self) -> Structure:
        return Structure()

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks | None:
        """Return the masks of the output, for inputs of which one is masked. None has them found in the op's jaxpr.

        `forward` then receives zeros in the padding, and what it returns there is discarded.
        """
        return None

    def pack_inputs(self, context: Context) -> tuple[ValueType, ...] | None:
        """Return the types that the inputs' valid positions are moved to, for an op that needs them consecutive."""
        return None

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        """argmin_y λᵀφ(x − y) + ‖y‖²/2 over the first input x, for an op that declares itself `proximal`."""
        raise NotImplementedError

    def initial_buffers(self, context: Context) -> PyTree:
        """State that is kept from step to step but not trained."""
        return None

    def next_buffers(self, inputs: Inputs, context: Context) -> PyTree:
        return context.buffers

    def freeze(self) -> Self:
        """Return the op that a `frozen` node runs. Override it where freezing also fixes the buffers."""
        return self

    def bounds(self) -> Mapping[str, tuple[float, float]]:
        """The interval that each bounded weight must stay in."""
        return {}

    def reads(self) -> tuple[str, ...]:
        """The nodes and inputs that the op's own settings name, besides those in `from`."""
        return ()

    def free_names(self) -> tuple[str, ...] | None:
        """The names in the op's expressions that it does not define itself; None if it has no expressions."""
        return None
