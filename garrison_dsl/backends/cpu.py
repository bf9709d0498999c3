"""The CPU backend: the host compiler builds the generated C, and OpenMP runs its grid on torch's threads."""

from __future__ import annotations

from garrison_dsl.backends.base import Launcher
from garrison_dsl.backends.launcher import cpu_launcher
from garrison_dsl.backends.library import HOST_FLAGS, LibraryBackend
from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import Dialect, Program


class Cpu(LibraryBackend):
    dialect = Dialect("garrison/cpu.h", has_grid=False)
    dlpack_device = "kDLCPU"
    link_flags = ("-ldl", "-fopenmp")
    exported_arguments = ("int64_t(omp_get_max_threads())",)
    exported_includes = ("#include <omp.h>",)

    def tilelang_target(self, target: Target) -> str:
        return "c"

    def host_source(self, program: Program, target: Target) -> tuple[str, list[str]]:
        flags = [*HOST_FLAGS, "-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
        contraction = f"-ffp-contract={'fast' if program.fuses_multiply_add else 'off'}"
        return cpu_launcher(program, self.source(program, target)), [*flags, contraction]

    def load(self, program: Program, target: Target) -> Launcher:
        import torch

        launch = super().load(program, target)
        return lambda *values: launch(*values, torch.get_num_threads())
