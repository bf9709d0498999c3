"""Names from a spec stay names, whatever they mean in Python, C, CUDA, Metal or the generated code itself."""

import json

import pytest
import torch
import tvm_ffi
from support.checking import check
from support.command import printed

import garrison_dsl as gq
from garrison_dsl.tensors import random_inputs
from garrison_dsl.toolchain import tools

SPEC = """
format class[lane, int] { threadIdx: int4[lane, int]; T: float16[lane, int // 32]; decode threadIdx * T }
kernel template(device: bfloat16[blocks, NULL], self: class[main, NULL], self_T: float32[main], _: float32)
    -> return: float32[blocks, main] {
  let lambda: int8[thread, constant] = 16 * device[thread, constant]
  return[thread, block] = _ * sum[float](lambda[thread, float] * self[block, float]) + self_T[block]
}"""
SIZES = {"blocks": 3, "NULL": 128, "main": 200}


@pytest.mark.parametrize("emulate", ["sm120", "metal"])
def test_in_generated_source(emulate):
    kernel = gq.loads(SPEC).kernel(emulate=emulate)
    assert check(kernel, random_inputs(kernel._ir, SIZES), ["self"]).comparison.relative_error < 0.01


def test_in_an_export(tmp_path):
    (tmp_path / "a spec.gq").write_text(SPEC)
    output = tmp_path / "int class.v2.so"
    printed("compile", tmp_path / "a spec.gq", "--target", "cpu", "--dims", "NULL=128,main=200", "-o", output)
    assert {path.name for path in tmp_path.iterdir()} == {
        "a spec.gq",
        *(f"int class.v2.{x}" for x in ("so", "h", "json")),
    }
    includes = [f"-I{tvm_ffi.libinfo.find_include_path()}", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
    tools.run_tool([tools.host_compiler(), "-xc", "-fsyntax-only", *includes, str(output.with_suffix(".h"))])

    kernel, library = gq.loads(SPEC).kernel(), tvm_ffi.load_module(str(output))
    inputs, result = random_inputs(kernel._ir, SIZES), torch.zeros(3, 200)
    values = {**inputs, **{f"self.{name}": field for name, field in inputs["self"].fields.items()}}
    values["_"] = float(inputs["_"])
    ordered = [values[each["name"]] for each in json.loads(output.with_suffix(".json").read_text())["inputs"]]
    library["run"](*ordered, result, torch.empty(library["workspace_bytes"](3), dtype=torch.uint8))
    assert torch.allclose(result.double(), kernel.reference(**inputs), rtol=1e-4, atol=1e-3)
