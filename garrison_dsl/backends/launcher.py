"""The C++ entry point of a program's library, in tvm-ffi's calling convention."""

from __future__ import annotations

from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import BLOCK, DeviceSource, Parameter, Program
from garrison_dsl.plan.stages import TensorCoreStage

ENTRY = "launch"
_C_TYPES = {"int32": "int32_t", "int64": "int64_t", "float32": "float"}


def cpu_launcher(program: Program, source: DeviceSource) -> str:
    """After the parameters come the number of CTAs and the number of threads to run them on."""
    pointers = {each.name for each in program.parameters if each.dtype == "tensor"}
    arguments = ", ".join(f"GqPointer{{{name}}}" if name in pointers else name for name in source.arguments)
    body = f"""\
  gq_run_grid(ctas, args[count - 1].v_int64, [=](int {BLOCK}) {{ {source.entry}({arguments}); }});
  return 0;"""
    return source.text + '\n#include "garrison/threads.h"\n' + _entry(program, "ii", body)


def cuda_launcher(program: Program, source: DeviceSource, cubin: bytes, target: Target) -> str:
    is_spread = target.has_dependent_launch and isinstance(program.stage, TensorCoreStage)
    to_share = target.shared_bytes if is_spread else 0
    first_tensor = next(index for index, each in enumerate(program.parameters) if each.dtype == "tensor")
    lines = [
        f'static GqKernel kernel(image, "{source.entry}");',
        f"int device = gq_tensor(args[{first_tensor}])->device.device_id, status = 0;",
        "bool switched;",
        f"if (kernel.enter(device, {max(source.shared_bytes, to_share // 2)}, &switched)) return -1;",
    ]
    for each in program.tensor_maps:
        shape = (
            f"{each.rows}, {each.columns}, {each.element_bytes}, {each.row_bytes}, {each.box_rows}, {each.box_bytes}"
        )
        lines += [
            f"GqTensorMap {each.name};",
            f"if (!status) status = kernel.describe(&{each.name}, {each.tensor}, {each.data_type}, {shape});",
        ]
    shape = f"{program.cluster}, {program.threads}, shared_bytes, {str(target.has_dependent_launch).lower()}"
    lines += [
        f"int shared_bytes = gq_claimed_bytes({source.shared_bytes}, {to_share}, ctas, {target.sm_count});",
        f"void* parameters[] = {{{', '.join(f'&{name}' for name in source.arguments)}}};",
        f"if (!status) status = kernel.launch(device, ctas, {shape}, parameters);",
        "kernel.leave(switched);",
        "return status;",
    ]
    image = f" {cubin.hex(' ')}".replace(" ", "\\x")
    return f'alignas(64) static const char image[] = "{image}";\n' + _entry(
        program, "i", "\n".join(f"  {line}" for line in lines)
    )


def _entry(program: Program, trailing: str, body: str) -> str:
    kinds = "".join(parameter.dtype[0] for parameter in program.parameters) + trailing
    unpacked = "".join(_unpack(parameter, index) for index, parameter in enumerate(program.parameters))
    return f"""
#include "garrison/launch.h"

extern "C" GQ_LINKAGE int __tvm_ffi_{ENTRY}(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {{
  if (!gq_arguments_match(args, count, "{kinds}")) return gq_fail("{program.name} was given the wrong arguments");
{unpacked}  int ctas = args[{len(program.parameters)}].v_int64;
{body}
}}
"""


def _unpack(parameter: Parameter, index: int) -> str:
    if parameter.dtype == "tensor":
        return f"  void* {parameter.name} = gq_data(args[{index}]);\n"
    field = "v_float64" if parameter.dtype == "float32" else "v_int64"
    return f"  {_C_TYPES[parameter.dtype]} {parameter.name} = args[{index}].{field};\n"
