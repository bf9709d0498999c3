"""The time of one call."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]  # the same work, each on its own copy of the weights
ROTATED_BYTES = 200e6  # four times the L2 of an H100
ROUNDS, REPLAYS = 5, 3
_GRAPH_US, _QUEUED = 3000, 32


def copies_needed(weight_bytes: int, device: torch.device) -> int:
    return min(max(3, math.ceil(ROTATED_BYTES / max(weight_bytes, 1))), 64) if device.type == "cuda" else 1


def microseconds(contenders: Sequence[Calls], device: torch.device, rounds: int = ROUNDS) -> list[float]:
    """A median for each contender. They take turns in changing order, since one that heats the GPU slows the next."""
    if device.type != "cuda":
        return _medians([_clock_timer(calls, device) for calls in contenders], rounds)
    with torch.cuda.device(device):  # events and graphs belong to the current one
        return _medians([_graph_timer(calls) for calls in contenders], rounds)


def host_microseconds(calls: Calls) -> float:
    """How long Python takes to queue one CUDA call."""
    samples = []
    for _ in range(ROUNDS * REPLAYS):
        torch.cuda.synchronize()
        samples.append(_on_the_clock(calls, _QUEUED))
    return statistics.median(samples)


def copy_bytes_per_us(device: torch.device) -> float:
    """The bandwidth of a CUDA device's memory, counting what a large copy reads and writes."""
    source = torch.zeros(1 << 29, dtype=torch.uint8, device=device)
    return 2 * source.nbytes / microseconds([[source.view(torch.float32).neg]], device)[0]


def _medians(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in timers]
    chance = random.Random(0)
    for _ in range(rounds):
        for timer, own in chance.sample(list(zip(timers, samples)), len(timers)):
            timer()
            own += [timer() for _ in range(REPLAYS)]
    return [statistics.median(own) for own in samples]


def _graph_timer(calls: Calls) -> Callable[[], float]:
    def timed(work: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    for call in calls:
        call()
    repeats = min(max(round(_GRAPH_US / timed(calls[0]) / len(calls)), 1), 8)
    graph = torch.cuda.CUDAGraph()
    # Entering frees the memory of earlier graphs, which torch cannot do once a capture runs short of it.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        for call in [*calls] * repeats:
            call()
    return lambda: timed(graph.replay) / (repeats * len(calls))


def _clock_timer(calls: Calls, device: torch.device) -> Callable[[], float]:
    if device.type == "mps":
        return lambda: _on_the_clock(calls, _QUEUED, torch.mps.synchronize)
    return lambda: _on_the_clock(calls, 1)


def _on_the_clock(calls: Calls, repeats: int, wait: Callable[[], object] = lambda: None) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        calls[0]()
    wait()
    return (time.perf_counter() - start) * 1e6 / repeats
