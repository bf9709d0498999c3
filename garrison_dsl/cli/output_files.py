"""Writing a file that the user named."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from garrison_dsl.errors import error


def check_writable(path: str) -> None:
    """Fails before the work is done, if the output plainly has nowhere to go."""
    with _folder_beside(path):
        pass


def write_whole(path: str, data: bytes) -> None:
    """Written aside and renamed, so that an interruption leaves an older file whole."""
    with _folder_beside(path) as folder:
        aside = folder / "output"
        with aside.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(os.path.realpath(path))


@contextmanager
def _folder_beside(path: str) -> Generator[Path]:
    destination = Path(os.path.realpath(path))
    try:
        # Renaming onto a device or a pipe would replace it.
        if destination.exists() and not destination.is_file():
            raise error(f"cannot write '{path}': it is not a regular file", "name a file")
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".garrison-") as folder:
            yield Path(folder)
    except OSError as problem:
        fix = "check that its folder exists, is writable and has free space"
        raise error(f"cannot write '{path}': {problem.strerror}", fix) from None
