"""From an NVIDIA GPU, as its driver describes it, to the target with that GPU's own budgets and rates."""

from __future__ import annotations

from dataclasses import dataclass, replace

from garrison_dsl.hardware.targets import Target, target_of_capability

_WITH_TCGEN05_INTEGERS = {100, 101, 110}  # Thor is SM101 to CUDA 12, and SM110 to CUDA 13
# The datasheets' bandwidth, by capability, of the chips that share the host's memory: AGX Orin, Thor and DGX Spark.
# Their drivers give no memory clock, or one that is not half of the transfer rate as it is on a card.
_INTEGRATED_BYTES_PER_US = {87: 204.8e3, 101: 273e3, 110: 273e3, 121: 273e3}
_LEAST_SHARE, _USUAL_SHARE = 0.85, 0.9  # of a peak rate, which a GPU sustains


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int
    sm_count: int
    threads: int  # of one SM, as is the shared memory
    shared_bytes: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int

    @property
    def capability(self) -> int:
        return self.major * 10 + self.minor

    @property
    def peak_bytes_per_us(self) -> float:
        return _INTEGRATED_BYTES_PER_US.get(self.capability, self.memory_clock_khz * self.memory_bus_bits / 4000)


def target_of_gpu(gpu: Gpu) -> Target | None:
    row = target_of_capability(gpu.major, gpu.minor)
    if row is None:
        return None
    if gpu.capability not in _WITH_TCGEN05_INTEGERS:
        row = replace(row, instructions=tuple(each for each in row.instructions if each.kind != "i8"))
    return replace(
        row,
        arch=row.arch.replace(str(row.capability), str(gpu.capability)),
        sm_count=gpu.sm_count,
        threads=min(row.threads, gpu.threads),
        shared_bytes=min(row.shared_bytes, gpu.shared_bytes),
        clocks_per_us=_sustained(row.clocks_per_us, gpu.clock_khz / 1000),
        dram_bytes_per_us=_sustained(row.dram_bytes_per_us, gpu.peak_bytes_per_us),
    )


def on_a_later_chip(target: Target, chip: Target) -> Target:
    """A target's code and budgets, at the rates of the chip that is to run it."""
    rates = {replace(each, macs_per_clock=0): each.macs_per_clock for each in chip.instructions}
    instructions = (
        replace(each, macs_per_clock=rates.get(replace(each, macs_per_clock=0), each.macs_per_clock))
        for each in target.instructions
    )
    return replace(
        target,
        assembled_for=chip.arch.removesuffix("a"),
        instructions=tuple(instructions),
        sm_count=chip.sm_count,
        clocks_per_us=chip.clocks_per_us,
        dram_bytes_per_us=chip.dram_bytes_per_us,
    )


def _sustained(of_the_row: float, peak: float) -> float:
    """A row's rate is that of one card, and SM90's was measured, so it is kept wherever it suits the GPU's peak."""
    return of_the_row if not peak or _LEAST_SHARE * peak <= of_the_row <= peak else _USUAL_SHARE * peak
