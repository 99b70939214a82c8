"""Converts the arrays of a checkpoint that release 0.1.0 wrote to the current training state."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_MUON_MOMENT = re.compile(
    r"(?P<prefix>.*\.inner_states)\.(?:adam|muon)\.inner_state\.0\.(?P<moment>mu|nu)\.(?P<weight>.*)"
)
_ADAM_DECAY_RATES = 0.9, 0.999


def migrate_checkpoint(arrays: Mapping[str, np.ndarray], template: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return `arrays` with the leaves of `template` that release 0.1.0 lacked or stored under another name.

    Args:
        arrays: The checkpoint's arrays by dotted name.
        template: The current state's leaves by dotted name, each with a shape and a dtype.
    """
    migrated = {name: array for name, array in arrays.items() if name in template or not _MUON_MOMENT.fullmatch(name)}
    for name in template.keys() - arrays.keys():
        if name == "state.scales":
            # That release's α applied to unscaled weights.
            migrated[name] = np.ones(template[name].shape, template[name].dtype)
        elif (match := _MUON_MOMENT.fullmatch(name)) and (
            moment := _convert_moment(arrays, **match.groupdict())
        ) is not None:
            migrated[name] = moment.astype(template[name].dtype)
    return migrated


def _convert_moment(arrays: Mapping[str, np.ndarray], prefix: str, moment: str, weight: str) -> np.ndarray | None:
    """That release gave Muon every 2-D weight. A weight that changes optimizer keeps its momentum."""
    names = [f"{prefix}.{optimizer}.inner_state.0.mu.{weight}" for optimizer in ("adam", "muon")]
    momentum = next((arrays[name] for name in names if name in arrays), None)
    if momentum is None or moment == "mu":
        return momentum
    # Muon kept no second moment. With this one, Adam's first update has a root mean square of at most its rate.
    step_count = max(int(arrays[f"{prefix}.adam.inner_state.0.count"]), 1)
    first_correction, second_correction = (1 - rate**step_count for rate in _ADAM_DECAY_RATES)
    return np.full_like(momentum, np.mean((momentum / first_correction) ** 2) * second_correction)
