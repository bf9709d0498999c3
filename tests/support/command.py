"""Running the `garrison` command in this process."""

import contextlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

from garrison_dsl.cli import main

ROOT = Path(__file__).parents[2]
LINEAR, KERNELS = ROOT / "examples" / "linear.gq", ROOT / "examples" / "kernels.gq"


@dataclass
class Result:
    status: int
    out: str
    err: str


def garrison(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def printed(*words):
    result = garrison(*words)
    assert result.status == 0, result
    return result.out


def refusal(*words):
    result = garrison(*words)
    assert (result.status, result.out) == (1, ""), result
    assert "error: " in result.err and "fix: " in result.err
    return result.err


def package_files():
    for folder, subfolders, names in os.walk(ROOT / "garrison_dsl", followlinks=True):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (Path(folder, name) for name in names if not name.startswith("."))
