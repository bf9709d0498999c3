"""Finding and running the compilers."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from garrison_dsl.errors import error

INCLUDE_DIR = Path(__file__).parent.parent / "templates" / "include"
_PIP_PACKAGES = {"nvcc": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}
# A warning of g++, clang, nvcc or ptxas, with the indented lines that quote its source.
_WARNING = re.compile(r"^(?:(?:\S.*)?\bwarning(?: #\S+)? *:|Remark:).*(?:\n[ \t].*)*", re.MULTILINE)
_MOST_LINES, _LONGEST_LINE = 20, 400


def host_compiler() -> str:
    wanted = os.environ.get("CXX") or "g++"
    if found := shutil.which(wanted):
        identity(found)  # refuses what is not a compiler
        return found
    raise error(f"the C++ compiler '{wanted}' was not found", "install g++, or name another compiler in CXX")


def cuda_tool(name: str) -> str:
    """A CUDA tool from CUDA_HOME, the PATH, NVIDIA's pip packages or the toolkit's usual place, in that order."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [str(Path(home, "bin")) for home in [os.environ.get("CUDA_HOME")] if home]
    folders += os.get_exec_path()
    folders += [str(Path(root, "cu13", "bin")) for root in (wheels and wheels.submodule_search_locations) or ()]
    if found := shutil.which(name, path=os.pathsep.join([*folders, "/usr/local/cuda/bin"])):
        return found
    raise error(f"{name} was not found", f"set CUDA_HOME to a CUDA toolkit, or run: pip install {_PIP_PACKAGES[name]}")


def run_tool(command: list[str], input: str | None = None, environment: dict[str, str] | None = None) -> str:
    """What the tool prints on standard output. `environment` is added to this process's."""
    variables = os.environ | (environment or {})
    try:
        done = subprocess.run(command, input=input, env=variables, capture_output=True, text=True, errors="replace")
    except OSError as cause:
        message = f"cannot start '{command[0]}': {cause.strerror}"
        raise error(message, "install it again, or name another in CXX or CUDA_HOME") from None
    if done.returncode:
        report = _errors(done.stderr) or f"its exit code was {done.returncode}"
        fix = "check that the compiler works and that the disk has room; if so, report this with the spec"
        raise error(f"{Path(command[0]).name} failed:\n{report}", fix)
    return done.stdout


def _errors(log: str) -> str:
    """The start of a tool's log, without the warnings, which could crowd out the cause."""
    lines = [line for line in _WARNING.sub("", log).splitlines() if line.strip()]
    return "\n".join(line[:_LONGEST_LINE] for line in lines[:_MOST_LINES])


@cache
def identity(tool: str) -> str:
    if version := run_tool([tool, "--version"]):
        return version
    raise error(f"'{tool}' is not a compiler: it prints no version", "check CXX and CUDA_HOME")


@cache
def native_features(compiler: str) -> str:
    """What -march=native means here, so that machines can share a cache."""
    return "".join(sorted(run_tool([compiler, "-march=native", "-dM", "-E", "-xc++", "-"], "").splitlines()))


def with_headers_inlined(text: str, folder: Path = INCLUDE_DIR) -> str:
    """Self-contained source, for a compiler that has no search path. Each header must be included only once."""

    def content(include: re.Match[str]) -> str:
        path = folder / include[1]
        return with_headers_inlined(path.read_text().replace("#pragma once\n", ""), path.parent)

    return re.sub(r'^#include "(.+)"$', content, text, flags=re.MULTILINE)


@cache
def headers_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(INCLUDE_DIR.rglob("*.h")))).hexdigest()
