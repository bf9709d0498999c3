"""From a program's text to a TileLang PrimFunc, and on to CUDA or C."""

from __future__ import annotations

import linecache
import re
from typing import Any

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.program import DeviceSource, Program

# The templates place every barrier, bound check and copy themselves.
_CONFIG = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_buffer_init_check": True,
    "tl.disable_loop_unswitching": True,
    "tirx.disable_storage_rewrite": True,
}


def prim_func(program: Program) -> Any:
    # TileLang reads a function's source back, so the text has to be known to linecache.
    file = f"<garrison {program.name} {hash(program.text):x}>"
    linecache.cache[file] = (len(program.text), None, program.text.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": "garrison_program"}
    try:
        exec(compile(program.text, file, "exec", dont_inherit=True), scope)
    finally:
        linecache.cache.pop(file, None)
    return scope[program.name]


def device_source(program: Program, target: Target) -> DeviceSource:
    import tilelang
    from tilelang import tvm

    on_cpu = target.backend == "cpu"
    function = prim_func(program)
    kind = tvm.target.Target("c" if on_cpu else {"kind": "cuda", "arch": target.arch})
    with kind, tvm.transform.PassContext(config=_CONFIG):
        artifact = tilelang.lower(function, target=kind)
    ((entry, kernel),) = artifact.device_mod.functions.items()
    # Garrison's headers take the place of all that TileLang puts before the kernel.
    definition = re.search(rf"^.*\b{entry.name_hint}\(.*\{{$", artifact.kernel_source, re.MULTILINE)
    assert definition
    text = f"{program.prelude}\n\n{artifact.kernel_source[definition.start() :]}"
    arguments = tuple(parameter.name for parameter in kernel.params)
    return DeviceSource(text, entry.name_hint, arguments, int(kernel.attrs.get("dyn_shared_memory_buf", 0)))
