"""The disk cache. An entry is built aside and renamed into place, and is checked against its digest when read."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from garrison_dsl.errors import error

FORMAT_VERSION = 1
CACHE_FIX = "set GARRISON_CACHE_DIR to a writable folder with free space"
_LOADER_TOKEN = re.compile(r"\$(?:ORIGIN|LIB|PLATFORM)\b|\$\{(?:ORIGIN|LIB|PLATFORM)\}", re.ASCII)


def cache_directory() -> Path:
    environment = os.environ
    shared = environment.get("TILELANG_CACHE_DIR") or environment.get("XDG_CACHE_HOME") or "~/.cache"
    base = Path(environment.get("GARRISON_CACHE_DIR") or Path(shared, "garrison"))
    try:
        base = base.expanduser().absolute()  # a tool would take a leading - or @ for an option
    except RuntimeError:
        raise error(f"there is no home folder for the kernel cache {base}", CACHE_FIX) from None
    except OSError:
        raise error(f"the kernel cache {base} is relative to a folder that was deleted", CACHE_FIX) from None
    if token := _LOADER_TOKEN.search(str(base)):
        message = f"no library can be loaded from the kernel cache {base}: the system's loader replaces {token[0]}"
        raise error(message, "set GARRISON_CACHE_DIR to a folder with another name")
    return base / f"v{FORMAT_VERSION}"


def lookup(key_parts: Sequence[str], suffix: str) -> Path | None:
    """The whole entry under this key, if there is one. Its name is the digest of its content."""
    for path in _entry_directory(key_parts).glob(f"*{suffix}"):
        try:
            if path.name == _digest(path.read_bytes()) + suffix:
                return path
        except OSError:
            continue
    return None


def cached(key_parts: Sequence[str], suffix: str, build: Callable[[Path], None]) -> Path:
    """The entry under this key. If it is missing or damaged, `build` writes it to the path that it is given."""
    if found := lookup(key_parts, suffix):
        return found
    directory = _entry_directory(key_parts)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".building-") as aside:
            built = Path(aside, f"entry{suffix}")
            build(built)
            with built.open("rb") as file:
                os.fsync(file.fileno())
                return built.replace(directory / (_digest(file.read()) + suffix))
    except OSError as cause:
        message = f"cannot write to the kernel cache {directory.parent}: {cause.strerror}"
        raise error(message, CACHE_FIX) from None


def _entry_directory(key_parts: Sequence[str]) -> Path:
    return cache_directory() / _digest("\0".join(key_parts).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
