"""From a program's text to a TileLang PrimFunc, and on to CUDA, C or Metal."""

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

    function = prim_func(program)
    kinds = {"cpu": "c", "cuda": {"kind": "cuda", "arch": target.arch}, "metal": "metal"}
    kind = tvm.target.Target(kinds[target.backend])
    with kind, tvm.transform.PassContext(config=_CONFIG):
        artifact = tilelang.lower(function, target=kind)
    ((entry, kernel),) = artifact.device_mod.functions.items()
    # Garrison's headers take the place of all that TileLang puts before the kernel.
    on_metal = target.backend == "metal"
    start = rf"^struct {entry.name_hint}_args_t|^\[\[kernel" if on_metal else rf"^.*\b{entry.name_hint}\(.*\{{$"
    definition = re.search(start, artifact.kernel_source, re.MULTILINE)
    assert definition
    text = artifact.kernel_source[definition.start() :]
    text = f"{program.prelude}\n\n{_unrolled_as_written(program, text) if on_metal else text}"
    arguments = tuple(parameter.name for parameter in kernel.params)
    return DeviceSource(text, entry.name_hint, arguments, int(kernel.attrs.get("dyn_shared_memory_buf", 0)))


def _unrolled_as_written(program: Program, metal: str) -> str:
    """TileLang forbids Metal to unroll any loop of over four trips, which would push arrays out of registers."""
    unrolled = "|".join(re.findall(r"for (\w+) in T\.unroll", program.text))
    metal = re.sub(r" *#pragma clang loop unroll\(disable\)\n", "", metal)
    return re.sub(rf"( *)for \(int (?:{unrolled}) = ", r"\1#pragma clang loop unroll(full)\n\g<0>", metal)
