"""The sections of a spec that belong to the layers above. Each is imported only for a spec that has it."""

import pkgutil
from typing import Any

SECTIONS = {
    "data": "moreau_compile.data:SOURCES",
    "optimizer": "moreau_compile.training.optimizer:Optimizer",
    "train": "moreau_compile.training.settings:Train",
}


def reader_of(section: str) -> Any:
    """The settings class, or the registry of them, whose `read` takes the section's entry."""
    return pkgutil.resolve_name(SECTIONS[section])
