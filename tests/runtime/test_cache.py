"""The disk cache: complete keys, atomic writes, and clear errors."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checking import THOROUGH, linear

import garrison_dsl as gq
from garrison_dsl.backends import CPU, base, parallel
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.passes.pipeline import lower
from garrison_dsl.plan.results import Request
from garrison_dsl.toolchain.cache import cached

CALL = """
import sys, torch, garrison_dsl as gq
spec = gq.loads(sys.argv[1])
y = spec.kernel()(torch.ones(2, 64).bfloat16(), spec.format("mxfp4").quantize(torch.ones(8, 64)))
print(y.unique().tolist(), "tilelang" in sys.modules)
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GARRISON_CACHE_DIR", str(tmp_path / "cache"))


def library(text, **sizes):
    request = Request(gq.loads(text).kernel()._ir, TARGETS["cpu"], sizes, {"M": 1})
    return CPU.library(lower(request).programs[0], TARGETS["cpu"])


def test_processes_race_then_load_without_tilelang_then_mend_damage(tmp_path, pytestconfig):
    def call(_=None):
        command = [sys.executable, "-c", CALL, linear("mxfp4")]
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=pytestconfig.rootpath).stdout

    with ThreadPoolExecutor(8) as pool:
        assert all(output.startswith("[64.0]") for output in pool.map(call, range(8 if THOROUGH else 2)))
    assert call() == "[64.0] False\n"
    for entry in (tmp_path / "cache").rglob("*.so"):
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert call() == "[64.0] False\n"


def test_a_key_covers_sizes_and_types():
    first = library(linear("mxfp4"), N=8, K=64)
    others = library(linear("mxfp4"), N=8, K=128), library(linear("mxfp4", y="float16"), N=8, K=64)
    assert len({first, *others}) == 3 and library(linear("mxfp4"), N=8, K=64) == first


def test_an_interrupted_build_leaves_no_entry(tmp_path):
    def interrupted(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(["key"], ".txt", interrupted)
    assert not list(tmp_path.rglob("*.txt"))
    assert cached(["key"], ".txt", lambda path: path.write_text("whole")).read_text() == "whole"


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.raises(gq.Error, match="cannot write to the kernel cache(.|\n)*GARRISON_CACHE_DIR"):
        library(linear("mxfp4"), N=8, K=64)


def test_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(gq.Error, match="'no-such-compiler' was not found"):
        library(linear("mxfp4"), N=8, K=64)


def test_a_script_without_a_main_guard_can_build_in_parallel(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(f"""
import sys, garrison_dsl as gq
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.plan.results import Request
from garrison_dsl.passes.pipeline import lower
from garrison_dsl.backends import parallel
parallel.worker_count = lambda: 6
kernel = gq.loads({linear("mxfp4")!r})._module.kernels["linear"]
plans = [lower(Request(kernel, TARGETS["cpu"], dict(N=8, K=k), dict(M=1))) for k in range(32, 192, 32)]
parallel.build_all([plan.programs[0] for plan in plans], TARGETS["cpu"])
print("once")""")
    environment = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True) == "once\n"
    assert len(list(tmp_path.rglob("*.so"))) == 5


@pytest.mark.parametrize("forks_fail", [False, True])
def test_forks_generate_the_sources_and_what_they_fail_at_is_done_again(monkeypatch, forks_fail):
    kernel, cpu, parent, here = gq.loads(linear("mxfp4")).kernel()._ir, TARGETS["cpu"], os.getpid(), []
    programs = [lower(Request(kernel, cpu, {"N": 8, "K": depth}, {"M": 1})).programs[0] for depth in range(32, 192, 32)]

    def generate(program, target, original=CPU._generate):
        if forks_fail and os.getpid() != parent:
            raise RuntimeError
        here.append(program)
        return original(program, target)

    monkeypatch.setattr(parallel, "worker_count", lambda: 6)
    monkeypatch.setattr(CPU, "_generate", generate)
    parallel.build_all(programs, cpu)
    assert here == (programs if forks_fail or sys.platform != "linux" else programs[:1])
    assert all(CPU.is_built(program, cpu) for program in programs)
    monkeypatch.setattr(base, "headers_digest", lambda: "newer")
    assert not CPU.is_built(programs[0], cpu)
