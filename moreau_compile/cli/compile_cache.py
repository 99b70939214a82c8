"""JAX's persistent compilation cache, with a checksum on every entry.

JAX stores an entry as a zstd frame without a checksum, so it would execute a damaged one. Each new entry is therefore
rewritten as a frame with a checksum. JAX's own decompression then rejects a damaged entry, and it compiles instead.
"""

import os
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
lazy from compression import zstd

import jax

RETENTION_DAYS = 30
SECONDS_PER_DAY = 86400
ENTRY_SUFFIX = "-cache"
TEMPORARY_SUFFIX = ".partial"
SCAN_STAMP = ".scanned"
"""Its modification time is that of the last scan of all entries."""
PENDING_MARKER = ".pending"
"""Exists while a new entry lacks its checksum. If a kill leaves it behind, the next command scans all entries."""

_BEFORE_WRITE_EVENT = "/jax/compilation_cache/cache_misses"
_AFTER_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def configure_cache(enabled: bool) -> None:
    """Turn the cache on or off for this process. A cache that cannot be read or written only costs a compile."""
    jax.config.update("jax_enable_compilation_cache", enabled)
    # zstd is an optional part of CPython.
    if not enabled or "JAX_COMPILATION_CACHE_DIR" in os.environ or not find_spec("_zstd"):
        return
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moreau-compile"
        # Entries are executed, so only this user may write them.
        directory.mkdir(0o700, parents=True, exist_ok=True)
        prune_entries(directory)
    except OSError, RuntimeError:
        return
    listener = _WriteListener(directory)
    jax.monitoring.register_event_listener(listener.handle_event)
    jax.monitoring.register_event_duration_secs_listener(listener.handle_duration)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def prune_entries(directory: Path) -> None:
    """Delete expired entries and those without a checksum: once a day, and after a kill during a write."""
    stamp, marker, now = directory / SCAN_STAMP, directory / PENDING_MARKER, time.time()
    if stamp.exists() and now - stamp.stat().st_mtime < SECONDS_PER_DAY and not marker.exists():
        return
    for entry in [*directory.glob(f"*{ENTRY_SUFFIX}"), *directory.glob(f"*{TEMPORARY_SUFFIX}")]:
        with suppress(FileNotFoundError):
            with entry.open("rb") as file:
                has_checksum = _has_checksum(file.read(5))
            if not has_checksum or now - entry.stat().st_mtime > RETENTION_DAYS * SECONDS_PER_DAY:
                entry.unlink()
    marker.unlink(missing_ok=True)
    stamp.touch()


def _has_checksum(frame: bytes) -> bool:
    """Bit 2 of the byte after zstd's four-byte magic number is the content checksum flag."""
    return len(frame) > 4 and bool(frame[4] & 0b100)


def add_checksums(entries: Iterable[Path]) -> None:
    """Rewrite `entries` that JAX has just written as zstd frames with a checksum. Truncated ones are deleted."""
    for entry in entries:
        if (content := _decompress_or_delete(entry)) is not None:
            temporary = entry.with_name(f"{os.getpid()}{TEMPORARY_SUFFIX}")
            temporary.write_bytes(zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1}))
            temporary.replace(entry)


def _decompress_or_delete(entry: Path) -> bytes | None:
    try:
        return zstd.decompress(entry.read_bytes())
    except zstd.ZstdError, FileNotFoundError:
        entry.unlink(missing_ok=True)
        return None


class _WriteListener:
    """Finds the entry that a compile has written by listing the directory before and after."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.previous_names: set[str] | None = None

    def _list_names(self) -> set[str]:
        return {name for name in os.listdir(self.directory) if name.endswith(ENTRY_SUFFIX)}

    def handle_event(self, event: str, **metadata: str | int) -> None:
        # JAX reports an error raised here as a failure to write, and skips the entry.
        if event == _BEFORE_WRITE_EVENT:
            (self.directory / PENDING_MARKER).touch()
            self.previous_names = self._list_names()

    def handle_duration(self, event: str, duration_secs: float, **metadata: str | int) -> None:
        if event != _AFTER_COMPILE_EVENT or self.previous_names is None:
            return
        previous_names, self.previous_names = self.previous_names, None
        with suppress(OSError):
            if new_names := self._list_names() - previous_names:
                add_checksums(self.directory / name for name in new_names)
            else:
                # JAX rejected an existing entry, and never replaces one.
                for name in previous_names:
                    _decompress_or_delete(self.directory / name)
            (self.directory / PENDING_MARKER).unlink()
