"""The `garrison` command: one module for each subcommand. Only those that compute import torch or TileLang."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """The exit code: 0, or 1 after any failure. The rest of Garrison is imported only once Ctrl-C is handled."""
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> NoReturn:
        interrupts.append(number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with suppress(ValueError):  # only the main thread gets signals
            signal.signal(signal.SIGINT, interrupt)
    try:
        from garrison_dsl.cli.entry import run_command

        return run_command(argv)
    except BaseException as problem:
        # A library that is interrupted while it loads may raise an error of its own instead.
        if not interrupts and not isinstance(problem, KeyboardInterrupt):
            raise
        print("error: interrupted", file=sys.stderr)
        return 1
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
