"""The files that a run or a sweep wrote. No other file in its directory is ever replaced or deleted.

The manifest lists each file under `files` with its valid checksums: one, or two while the file is being replaced.
`None` stands for a file that does not exist yet. The manifest is saved before the file, so a kill at any time leaves
the two consistent.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from moreau_compile.errors import SpecError
from moreau_compile.runs.checksums import compute_file_checksum, compute_json_checksum
from moreau_compile.runs.files import as_json, write, writing
from moreau_compile.runs.folder import FORMAT, REPORT, SUMMARY, read_manifest

# Release 0.1.0 listed no files, so its outputs are recognised by how they begin.
_UNLISTED_SIGNATURES = {
    REPORT: rb'<!doctype html>\r?\n<html lang="en"><head><meta .*Content-Security-Policy',
    SUMMARY: rb'\{\s*"format": 1,',
    "results.csv": rb"rank,(?s:.*),seed,folder,status,",
    "curves.csv": rb"metric\r?\n|(?s:.*),seed,step,seconds,metric,value\r?\n",
    ".png": rb"\x89PNG(?s:.{,64})Matplotlib",
    ".safetensors": rb"(?s:.{8})\{",
}


class OwnedFiles:
    """Writes and deletes the files of one directory, and keeps its manifest up to date. The caller holds the lock.

    Args:
        directory: A run or sweep directory. It may be empty or not exist yet.
        names: Every file that the caller may write or delete, relative to `directory`.
        kind: "run" or "sweep".

    Raises:
        SpecError: One of `names` exists with contents that the run or sweep did not write.
    """

    def __init__(self, directory: Path, names: Iterable[str], kind: str = "run") -> None:
        self.directory, self._manifest_path = directory, directory / f"{kind}.json"
        manifest = read_manifest(directory, kind) if self._manifest_path.exists() else {"files": {}}
        self.entries = {key: value for key, value in manifest.items() if key not in ("format", "files", "checksum")}
        """The manifest's other entries. They are saved with the next change."""
        self._checksums: dict[str, list[str | None]] = manifest.get("files", {})
        for name in names:
            path = directory / name
            if path.parent != directory and os.path.lexists(path.parent) and not path.parent.is_dir():
                raise SpecError(f"{path.parent} is not a directory, and the {kind} writes {path}", "move it away")
            if os.path.lexists(path) and not self._claim_file(name, is_listed="files" in manifest):
                cause = f"{path} is damaged, edited or not written by this {kind}, and resuming would replace it"
                raise SpecError(cause, f"move it away, and the {kind} writes a new one")

    def _claim_file(self, name: str, is_listed: bool) -> bool:
        """Return whether the existing file `name` is owned, and if so record its one current checksum."""
        try:
            content = (self.directory / name).read_bytes()
            checksum = compute_file_checksum(name, content)
        except OSError, ValueError:
            return False
        if is_listed:
            is_owned = checksum in self._checksums.get(name, ())
        else:
            signature = _UNLISTED_SIGNATURES.get(name) or _UNLISTED_SIGNATURES.get(Path(name).suffix, b"")
            is_owned = bool(re.match(signature, content))
        if is_owned:
            self._checksums[name] = [checksum]
        return is_owned

    def has_contents(self, contents: Mapping[str, bytes]) -> bool:
        """Return whether the files already hold `contents`."""
        return all(self._checksums.get(name) == [compute_file_checksum(name, data)] for name, data in contents.items())

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write each of `contents` under its name, in order."""
        checksums = {name: compute_file_checksum(name, content) for name, content in contents.items()}
        self._checksums |= {name: [*self._checksums.get(name, [None]), new] for name, new in checksums.items()}
        self.save_manifest()
        for name, content in contents.items():
            with writing(path := self.directory / name):
                path.parent.mkdir(exist_ok=True)
            write(path, content)
        self._checksums |= {name: [checksum] for name, checksum in checksums.items()}
        self.save_manifest()

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are owned, and a subdirectory that this leaves empty."""
        if not (owned_names := [name for name in names if name in self._checksums]):
            return
        for name in owned_names:
            with writing(path := self.directory / name):
                path.unlink(missing_ok=True)
            if path.parent != self.directory:
                with suppress(OSError):
                    path.parent.rmdir()
            del self._checksums[name]
        self.save_manifest()

    def unlist_file(self, name: str) -> None:
        """Drop the checksum of a file that is about to be appended to."""
        self._checksums.pop(name, None)

    def save_manifest(self) -> None:
        manifest: dict[str, Any] = {"format": FORMAT, **self.entries, "files": self._checksums}
        write(self._manifest_path, as_json(manifest | {"checksum": compute_json_checksum(manifest)}, 2))
