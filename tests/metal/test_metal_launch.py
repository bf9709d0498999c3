"""The path that MPS tensors take, with the emulator in the place of `torch.mps.compile_shader`."""

import pytest
import torch
from support.checking import USES, check, kernel_on

import garrison_dsl as gq
from garrison_dsl.emulation.metal import compile_shader
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.runtime import first_use, machine
from garrison_dsl.tensors import random_inputs

# Neither the tensors nor the scalars are used in the order of their names, and `up` and `down` have one shape.
SPEC = f"""{USES}
kernel f(x: bfloat16[M, K], w: mxfp4[N, K], up: float32[N], down: float32[N], z: float32, big: int64, a: int32)
    -> y: float32[M, N] {{
  y[m, n] = z * sum[k](x[m, k] * w[n, k]) * up[n] - down[n] + big // 1000000000 + where(m < a + 3, 100, 0)
}}"""


class Mps:
    """Records what torch would be given. `meddle` changes a call on its way, as a wrong launcher would."""

    def __init__(self):
        self.sources, self.calls, self.properties = [], [], {}
        self.meddle = lambda arguments, grid: (arguments, grid)

    def compile_shader(self, source):
        self.sources.append(source)
        library = compile_shader(source)
        kernel = library.gemm_kernel

        def call(*arguments, threads, group_size):
            self.calls.append((arguments, threads, group_size))
            arguments, grid = self.meddle(arguments, {"threads": threads, "group_size": group_size})
            kernel(*arguments, **grid)

        vars(call).update({"thread_execution_width": 32, "max_threads_per_threadgroup": 128, **self.properties})
        library.gemm_kernel = call
        return library


@pytest.fixture
def mps(monkeypatch):
    mock = Mps()
    monkeypatch.setattr(torch.mps, "compile_shader", mock.compile_shader)
    monkeypatch.setattr(machine.Machine, "emulates", False)
    monkeypatch.setattr("garrison_dsl.runtime.kernel.check_once", lambda *_: None)  # it would launch too
    machine._load.cache_clear()
    yield mock
    machine._load.cache_clear()


def inputs_for(kernel, rows):
    return {**random_inputs(kernel._ir, {"M": rows, "N": 40, "K": 64}), "z": -0.3, "big": -7 * 10**12, "a": -1}


def run(rows=5):
    kernel = kernel_on("metal", SPEC)
    return check(kernel, inputs_for(kernel, rows))


def test_an_mps_device_has_the_metal_target():
    found = machine.machine_for(torch.device("mps"))
    assert found.target == TARGETS["metal"] and not found.emulates


def test_arguments_and_grid_follow_m_without_another_compile(mps):
    for rows in (1, 5, 8, 9, 70, 0):
        run(rows)
    assert len(mps.sources) == 2
    assert [(threads // 128, size) for _, threads, size in mps.calls] == [(n, 128) for n in (3, 6, 6, 1, 3)]
    for (*tensors, words), _, _ in mps.calls:
        assert all(isinstance(each, torch.Tensor) for each in tensors) and {type(word) for word in words} == {int}


@pytest.mark.parametrize(
    "meddle",
    [
        lambda given, grid: ((given[1], given[0], *given[2:]), grid),
        lambda given, grid: ((*given[:-1], given[-1][::-1]), grid),
        lambda given, grid: ((*given[:-1], given[-1][:-1]), grid),
        lambda given, grid: (given[:-1], grid),
        lambda given, grid: (given, {**grid, "threads": grid["threads"] // 128}),
        lambda given, grid: (given, {**grid, "group_size": 256}),
    ],
    ids=["tensors swapped", "scalars reversed", "a scalar missing", "no scalars", "blocks for threads", "large groups"],
)
def test_a_wrong_launch_is_noticed(mps, meddle):
    mps.meddle = meddle
    with pytest.raises((AssertionError, gq.Error)):
        run()


def test_the_first_use_refuses_a_device_that_gives_wrong_values(mps, monkeypatch, tmp_path):
    run()  # compiled before the cache moves
    monkeypatch.setenv("GARRISON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("garrison_dsl.runtime.kernel.check_once", first_use.check_once)
    mps.meddle = lambda given, grid: ((given[1], given[0], *given[2:]), grid)
    with pytest.warns(UserWarning, match="emulated only"), pytest.raises(gq.Error, match="gives wrong values"):
        run()


def test_strided_and_offset_tensors_give_the_same_bits(mps):
    kernel = kernel_on("metal", SPEC)
    inputs = inputs_for(kernel, 5)
    x = torch.cat([inputs["x"], inputs["x"]], 1)[:, :64]
    up = torch.cat([torch.zeros(1), inputs["up"]])[1:]
    assert kernel(**{**inputs, "x": x, "up": up}).equal(kernel(**inputs))


def test_an_empty_tensor_is_never_bound(mps):
    text = """kernel f(x: float32[T, K], token: int32[M], w: float32[N, K]) -> y: float32[M, N] {
      y[m, n] = sum[k](x[token[m], k] * w[n, k]) }"""
    y = kernel_on("metal", text)(torch.empty(0, 8), torch.zeros(2, dtype=torch.int32), torch.ones(3, 8))
    assert y.equal(torch.zeros(2, 3)) and all(each.numel() for each in mps.calls[0][0][:-1])


@pytest.mark.parametrize(
    ("properties", "message"),
    [({"thread_execution_width": 64}, "have 64 lanes"), ({"max_threads_per_threadgroup": 96}, "96 threads at most")],
)
def test_an_unfit_gpu_is_refused(mps, properties, message):
    mps.properties = properties
    with pytest.raises(gq.Error, match=message):
        run()


def test_a_compiler_error_is_reported(mps, monkeypatch):
    def refuse(source):
        raise SyntaxError("program_source:1:1: error: no")

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    with pytest.raises(gq.Error, match="could not compile gemm:\nprogram_source:1:1"):
        run()


def test_the_limits_of_a_launch_are_errors():
    (program,), target = run().plan.programs, TARGETS["metal"]
    launch = machine.Machine(torch.device("cpu"), target).load(program)
    with pytest.raises(gq.Error, match="limited to 4294967295 threads"):
        launch(*[None] * len(program.parameters), 2**25)
    names = [f"x{number}" for number in range(30)]
    arguments, total = ", ".join(f"{name}: float32[1]" for name in names), " + ".join(f"{name}[i]" for name in names)
    with pytest.raises(gq.Error, match="can take 30 tensors, and encode_output needs 31"):
        kernel_on("metal", f"kernel f({arguments}) -> y: float32[1] {{ y[i] = {total} }}")(*[torch.ones(1)] * 30)
