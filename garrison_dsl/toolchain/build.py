"""Building a program into a shared library, through the cache."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
import threading
from functools import cache
from pathlib import Path
from typing import Literal

from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.program import DeviceSource, Program
from garrison_dsl.toolchain import frontend, launcher
from garrison_dsl.toolchain.cache import cached, lookup
from garrison_dsl.toolchain.nvcc import run_nvcc
from garrison_dsl.toolchain.tools import (
    INCLUDE_DIR,
    cuda_tool,
    headers_digest,
    host_compiler,
    identity,
    native_features,
    run_tool,
    with_headers_inlined,
)

HOST_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w")
_TILELANG = threading.Lock()  # its builder keeps global state


def source_of(program: Program, target: Target) -> DeviceSource:
    def write(path: Path) -> None:
        with _TILELANG:
            _import_tilelang()
            path.write_text(json.dumps(dataclasses.asdict(frontend.device_source(program, target))))

    stored = json.loads(cached(_source_key(program, target), ".json", write).read_text())
    text = with_headers_inlined(stored["text"]) if target.backend == "metal" else stored["text"]
    return DeviceSource(text, stored["entry"], tuple(stored["arguments"]), stored["shared_bytes"])


def is_built(program: Program, target: Target) -> bool:
    """Whether loading it would compile nothing. Each step's key holds the result of the one before."""
    if not lookup(_source_key(program, target), ".json"):
        return False
    if target.backend == "cuda" and not lookup(_assembly_key(*_assembly(program, target, "cubin")), ".cubin"):
        return False
    return target.backend == "metal" or bool(lookup(_library_key(target, *host_source(program, target)), ".so"))


def assemble(program: Program, target: Target, output: Literal["cubin", "ptx"] = "cubin") -> Path:
    text, flags = _assembly(program, target, output)

    def write(path: Path) -> None:
        path.write_bytes(run_nvcc(text, flags))

    return cached(_assembly_key(text, flags), f".{output}", write)


def disassemble(program: Program, target: Target) -> str:
    return run_tool([cuda_tool("nvdisasm"), "-c", str(assemble(program, target))])


def library(program: Program, target: Target) -> Path:
    if target.backend == "metal":
        message = "a Metal kernel has no library of its own: torch compiles its source on first use"
        raise error(message, "get the source with `garrison lower --target metal --emit source`")
    compiler, (text, flags) = host_compiler(), host_source(program, target)

    def write(path: Path) -> None:
        run_tool([compiler, *flags, *includes(), "-xc++", "-", "-o", str(path), "-ldl"], text)

    return cached(_library_key(target, text, flags), ".so", write)


def host_source(program: Program, target: Target) -> tuple[str, list[str]]:
    """The C++ of a program's library, and the flags to compile it with."""
    source = source_of(program, target)
    if target.backend == "cuda":
        return launcher.cuda_launcher(program, source, assemble(program, target).read_bytes()), [*HOST_FLAGS, "-O1"]
    flags = [*HOST_FLAGS, "-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
    contraction = f"-ffp-contract={'fast' if program.fuses_multiply_add else 'off'}"
    return launcher.cpu_launcher(program, source), [*flags, contraction]


def includes() -> list[str]:
    return [f"-I{INCLUDE_DIR}", f"-I{_ffi_headers()}"]


def _import_tilelang() -> None:
    """It makes a cache folder of its own, by default in the home folder, which a container may not let it."""
    try:
        importlib.import_module("tilelang")
    except OSError as cause:
        fix = "if that is its cache, set TILELANG_CACHE_DIR to a writable folder; otherwise install it again"
        raise error(f"TileLang cannot be loaded: {cause}", fix) from None


def _assembly(program: Program, target: Target, output: str) -> tuple[str, list[str]]:
    """A program's CUDA, and nvcc's flags for it."""
    code = f"-gencode=arch=compute_{target.arch[3:]},code={target.assembled_for or target.arch}"
    flags = [f"-{output}", "-std=c++17", code, f"-fmad={str(program.fuses_multiply_add).lower()}"]
    return source_of(program, target).text, flags


def _assembly_key(text: str, flags: list[str]) -> list[str]:
    return [text, *flags, identity(cuda_tool("nvcc")), headers_digest()]


def _library_key(target: Target, text: str, flags: list[str]) -> list[str]:
    compiler = host_compiler()
    key = [text, *flags, identity(compiler), headers_digest(), platform.machine(), _version("apache-tvm-ffi")]
    return [*key, native_features(compiler)] if target.backend == "cpu" else key


def _source_key(program: Program, target: Target) -> list[str]:
    return [program.text, target.arch, _version("tilelang"), Path(frontend.__file__).read_text()]


@cache
def _version(package: str) -> str:
    return importlib.metadata.version(package)


def _ffi_headers() -> Path:
    """Found without importing tvm_ffi, which would load torch."""
    spec = importlib.util.find_spec("tvm_ffi")
    assert spec and spec.origin
    return Path(spec.origin).parent / "include"
