"""Notes on long work. They go to standard error, so that a command's output can be piped."""

from __future__ import annotations

import sys


def progress(text: str) -> None:
    print(f"{text}...", file=sys.stderr, flush=True)
