"""Benchmark results as Markdown tables."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence

from garrison_dsl.bench.measure import Result


def report(results: Sequence[Result]) -> str:
    return "\n\n".join(
        "\n".join(_table(name, list(own))) for name, own in itertools.groupby(results, lambda each: each.job)
    )


def _table(name: str, results: list[Result]) -> Iterator[str]:
    ours, *peers = results[0].microseconds
    header = [
        *results[0].sizes,
        *(f"{each} (us)" for each in (ours, *peers)),
        *(f"vs {peer}" for peer in peers),
        "weights (GB/s)",
        "over the bound",
    ]
    rows = [header]
    for result in results:
        times = result.microseconds
        row = [*map(str, result.sizes.values()), *(f"{time:.1f}" for time in times.values())]
        rows.append(
            [
                *row,
                *(f"{times[peer] / times[ours]:.2f}x" for peer in peers),
                f"{result.weight_bytes / times[ours] / 1000:.0f}",
                f"{times[ours] / result.bound_microseconds:.2f}x" if result.bound_microseconds else "-",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    yield f"{name} ({', '.join(sorted({result.path for result in results}))} path)\n"
    yield from ("| " + " | ".join(text.rjust(width) for text, width in zip(row, widths)) + " |" for row in rows)
    yield from [""] if peers else []
    for peer in peers:
        ratios = [result.microseconds[peer] / result.microseconds[ours] for result in results]
        summary = f"geometric mean {statistics.geometric_mean(ratios):.3f}x, lowest {min(ratios):.2f}x"
        yield f"Speed over {peer} ({results[0].versions[peer]}): {summary}"
