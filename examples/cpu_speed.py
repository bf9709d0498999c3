"""The CPU's layers beside ggml and beside torch's bfloat16, at 4096 x 4096, and what a second thread gains.

A time on one thread is the least CPU time of its repeats, so it holds up on a busy machine. The gain of two threads is
taken on the wall clock, and needs two idle cores. Every output of Garrison's is first checked against the reference.

pip install llama-cpp-python
python examples/cpu_speed.py
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

import garrison_dsl as gq
from garrison_dsl.bench import ggml
from garrison_dsl.hardware.vectors import host_vectors
from garrison_dsl.tensors.random_formats import random_quantized

GGUF, FEW_BITS = ["q4_0", "q4_k", "q8_0"], ["q2_k", "iq3_s", "iq2_xxs", "iq1_s"]
FOUR_BITS = ["int4_group", "gptq", "gptq_act", "awq", "mlx", "q4_0", "q4_k", "iq4_xs", "mxfp4", "nvfp4", "bnb4"]
USES = "use std.affine; use std.bnb; use std.gguf; use std.mx; use std.scaled\n"
REPEATS = {1: 150, 256: 3}  # by the number of rows
Call = Callable[[], object]


def least_milliseconds(calls: list[Call], repeats: int, clock: Callable[[], float] = time.thread_time) -> list[float]:
    """The contenders take turns, so that all meet the same load and none keeps the cache to itself."""
    least = [float("inf")] * len(calls)
    for _ in range(repeats):
        for number, call in enumerate(calls):
            start = clock()
            call()
            least[number] = min(least[number], (clock() - start) * 1000)
    return least


def layers(format: str, size: int, rounded: bool) -> Iterator[tuple[Tensor, gq.QuantizedTensor, Callable[[], Tensor]]]:
    """For each number of rows: the activations, the weights, and a checked call of a layer."""
    let, rows = ("let a: q8_0[m, k] = x[m, k]\n", "a") if rounded else ("", "x")
    spec = gq.loads(f"""{USES}kernel f(x: bfloat16[M, K], w: {format}[N, K]) -> y: bfloat16[M, N] {{
      {let} y[m, n] = sum[k]({rows}[m, k] * w[n, k]) }}""")
    w = random_quantized(spec.format(format)._ir, (size, size), 0)
    layer = gq.nn.QuantLinear(w, activations=spec.format("q8_0") if rounded else None)
    for count in REPEATS:
        x = torch.randn(count, size).bfloat16()
        spec.kernel().check(layer(x)[-4:], x[-4:], w)
        yield x, w, partial(layer, x)


def beside_ggml(formats: list[str], size: int) -> None:
    print("\n| Weights | M | Garrison (ms) | ggml | ggml, repacked | Lead |\n| --- | --: | --: | --: | --: | --: |")
    leads = []
    for format in formats:
        for x, w, ours in layers(format, size, rounded=True):
            theirs = [ggml.ggml_layer(format, w, repacked=False)(x)]
            with suppress(ValueError):  # not every type has that layout
                theirs.append(ggml.ggml_layer(format, w, repacked=True)(x))
            assert all((call() - ours()).norm() < 0.02 * call().norm() for call in theirs), "ggml disagrees"
            times = least_milliseconds([ours, *theirs], REPEATS[len(x)])
            leads.append(min(times[1:]) / times[0])
            cells = [*(f"{each:.3g}" for each in times), "-"][:3]
            print(f"| {format} | {len(x)} | {' | '.join(cells)} | {leads[-1]:.2f}x |", flush=True)
    print(f"\nOver {ggml.version()}: geometric mean {statistics.geometric_mean(leads):.2f}x, lowest {min(leads):.2f}x")


def beside_torch(size: int) -> None:
    print(
        "\n| Weights |" + "".join(f" M={rows} (ms) | torch | Lead |" for rows in REPEATS) + "\n| --- |" + " --: |" * 6
    )
    dense = torch.randn(size, size).bfloat16()
    for format in FOUR_BITS:
        cells = ""
        for x, _, ours in layers(format, size, rounded=False):
            own, theirs = least_milliseconds([ours, partial(torch.nn.functional.linear, x, dense)], REPEATS[len(x)])
            cells += f" {own:.3g} | {theirs:.3g} | {theirs / own:.2f}x |"
        print(f"| {format} |{cells}", flush=True)


def with_two_threads(size: int) -> None:
    def on(threads: int, call: Call) -> None:
        torch.set_num_threads(threads)
        call()

    print("\n| Kernel, at M=256 | One thread (ms) | Two | Gain |\n| --- | --: | --: | --: |")
    for name, rounded in (("q8_0 x q4_0", True), ("bfloat16 x q4_0", False)):
        *_, (x, _, ours) = layers("q4_0", size, rounded)
        one, two = least_milliseconds([partial(on, threads, ours) for threads in (1, 2)], 60, time.perf_counter)
        print(f"| {name} | {one:.3g} | {two:.3g} | {one / two:.2f}x |", flush=True)


TABLES = {
    "ggml": partial(beside_ggml, GGUF),
    "few-bits": partial(beside_ggml, FEW_BITS),
    "torch": beside_torch,
    "threads": with_two_threads,
}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=4096, help="N and K; a multiple of 256")
parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
arguments = parser.parse_args()
print(f"{host_vectors().name}, torch {torch.__version__}, load average {os.getloadavg()[0]:.1f}")
for table in arguments.tables:
    torch.set_num_threads(1)
    try:
        TABLES[table](arguments.size)
    except ImportError as cause:
        print(f"\nggml is left out, since llama-cpp-python is not installed ({cause})")
print(f"\nload average {os.getloadavg()[0]:.1f}")
