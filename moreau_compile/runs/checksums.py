"""CRC-32 checksums of the files in run and sweep directories."""

import json
import zlib
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np

from moreau_compile.errors import Faults
from moreau_compile.spec.text import read_text

_EDITABLE_SECTIONS = ("train", "optimizer")


def compute_json_checksum(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"


def compute_file_checksum(name: str, content: bytes) -> str:
    """Return the checksum of a file. Line endings, and the layout of JSON and YAML, do not affect it.

    Args:
        name: The file's name, whose suffix gives the format.
        content: The file's bytes.

    Raises:
        ValueError: A JSON or YAML file does not parse.
    """
    match PurePath(name).suffix:
        case ".json":
            return compute_json_checksum(json.loads(content))
        case ".yaml":
            return compute_json_checksum(_parse_model_sections(name, content))
        case ".jsonl" | ".csv" | ".html":
            content = content.replace(b"\r\n", b"\n")
    return f"{zlib.crc32(content):08x}"


def _parse_model_sections(name: str, content: bytes) -> dict[str, object]:
    """Parse a spec, without the entries that change no prediction: `train`, `optimizer` and the data's paths."""
    entry = read_text(content, name, Faults())
    sections = {key: section.plain() for key, section in entry.mapping.items() if key not in _EDITABLE_SECTIONS}
    if isinstance(data := sections.get("data"), dict):
        sections["data"] = {key: value for key, value in data.items() if not key.endswith("path")}
    return sections


def compute_tensor_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    """Return the checksum of the names, dtypes, shapes and values of C-contiguous `tensors`."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(json.dumps([name, tensor.dtype.name, tensor.shape]).encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
