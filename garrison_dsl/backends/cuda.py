"""The CUDA backend: nvcc assembles a cubin, which a small library embeds and launches through the driver alone."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from garrison_dsl.backends.base import Launcher
from garrison_dsl.backends.launcher import cuda_launcher
from garrison_dsl.backends.library import HOST_FLAGS, LibraryBackend
from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import DeviceSource, Dialect, Program
from garrison_dsl.toolchain.cache import cached, lookup
from garrison_dsl.toolchain.cuda_compilers import compiler_for, compiler_to_run
from garrison_dsl.toolchain.tools import cuda_tool, headers_digest, run_tool


class Cuda(LibraryBackend):
    dialect = Dialect("garrison/cuda.h", prints_floats_exactly=True)
    languages = ("tir", "source", "ptx", "sass")
    dlpack_device = "kDLCUDA"

    def tilelang_target(self, target: Target) -> dict[str, str]:
        return {"kind": "cuda", "arch": target.arch}

    def kernel_text(self, program: Program, generated: DeviceSource, prelude: list[str]) -> str:
        """A load through a restricted pointer counts as constant, so it could move above a dependent launch's wait."""
        return super().kernel_text(program, generated, prelude).replace(" __restrict__", "")

    def host_source(self, program: Program, target: Target) -> tuple[str, list[str]]:
        cubin = self.assemble(program, target).read_bytes()
        return cuda_launcher(program, self.source(program, target), cubin, target), [*HOST_FLAGS, "-O1"]

    def load(self, program: Program, target: Target) -> Launcher:
        compiler_to_run(target.chip)
        return super().load(program, target)

    def emulate(self, program: Program, target: Target) -> Launcher:
        from garrison_dsl.emulation import cuda

        return cuda.load(program, self.source(program, target), target.capability * 10, target.has_dependent_launch)

    def show(self, program: Program, target: Target, language: str) -> str:
        if language == "ptx":
            return self.assemble(program, target, "ptx").read_text()
        if language == "sass":
            return run_tool([cuda_tool("nvdisasm"), "-c", str(self.assemble(program, target))])
        return super().show(program, target, language)

    def assemble(self, program: Program, target: Target, output: Literal["cubin", "ptx"] = "cubin") -> Path:
        text, compiler = self.source(program, target).text, compiler_for(target.chip)

        def write(path: Path) -> None:
            path.write_bytes(compiler.compile(text, target.arch, target.chip, output, _flags(program)))

        return cached(self._assembly_key(program, target), f".{output}", write)

    def _is_assembled(self, program: Program, target: Target) -> bool:
        return bool(lookup(self._assembly_key(program, target), ".cubin"))

    def _assembly_key(self, program: Program, target: Target) -> list[str]:
        text, compiler = self.source(program, target).text, compiler_for(target.chip)
        return [text, target.arch, target.chip, *_flags(program), compiler.identity, headers_digest()]


def _flags(program: Program) -> list[str]:
    return ["-std=c++17", f"-fmad={str(program.fuses_multiply_add).lower()}"]
