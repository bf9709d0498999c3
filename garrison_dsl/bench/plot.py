"""Benchmark results as a picture: speed against M, with a panel for each kernel and shape."""

from __future__ import annotations

import importlib
import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

from garrison_dsl.bench.measure import OURS, Result

_COLUMNS = 3


def plot(results: Sequence[Result], kind: str) -> bytes:
    """`kind` is a picture format, such as "png"."""
    panels = [list(own) for _, own in itertools.groupby(results, _title)]
    columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    figure = importlib.import_module("matplotlib.figure").Figure((4.5 * columns, 3.4 * rows), layout="constrained")
    for number, panel in enumerate(panels):
        _draw(figure.add_subplot(rows, columns, number + 1), panel)
    figure.savefig(picture := io.BytesIO(), format=kind)
    return picture.getvalue()


def _title(result: Result) -> str:
    return f"{result.job}: " + " ".join(f"{name}={size}" for name, size in result.sizes.items() if name != "M")


def _draw(axes: Any, results: list[Result]) -> None:
    def line(label: str, times: Sequence[float | None], **style: object) -> None:
        rows = [result.sizes.get("M", 1) for result in results]
        speeds = [ours / (time or math.nan) for ours, time in zip(own_times, times)]
        axes.plot(rows, speeds, label=label, **style)

    own_times = [result.entries[OURS].microseconds for result in results]
    for name in dict.fromkeys(name for result in results for name in result.entries):
        times = [result.entries[name].microseconds if name in result.entries else None for result in results]
        line(name, times, marker="o", linewidth=2.5 if name == OURS else 1.2)
    if any(result.bound_microseconds for result in results):
        line("bound", [result.bound_microseconds for result in results], color="gray", linestyle="--")
    axes.set(title=_title(results[0]), xlabel="M", ylabel="speed over Garrison's", xscale="log", ylim=(0, None))
    axes.legend(fontsize="small")
