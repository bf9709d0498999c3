"""Garrison's one TIR pass. It erases what only readers and type checks need, so that TileLang can generate source.

- A `T.gq` operation becomes a call of its header's function.
- A tensor becomes a pointer to bytes, and a fragment becomes 32-bit words. TileLang's code generators lack most
  narrow types, and the headers' functions take raw bits anyway.
- An element of a shared buffer that the plan has placed becomes a 32-bit address.
"""

from __future__ import annotations

import math
from typing import Any

from garrison_dsl.plan.launch import UNROLLED, DeviceSource
from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.templates import compat
from garrison_dsl.templates.compat import Buffer, PrimExpr, T, tirx, tvm
from garrison_dsl.templates.declarations import named
from garrison_dsl.templates.intrinsics import INTRINSICS, PREFIX, Ref
from garrison_dsl.templates.tracing import Traced


def lower(traced: Traced, target: str | dict[str, str]) -> DeviceSource:
    """The text starts with TileLang's own preamble, which the backend replaces."""
    text, kernel = compat.generate(_Eraser(traced).function(), target)
    stage, arguments = traced.scope.program.stage, tuple(parameter.name for parameter in kernel.params)
    placed = stage.smem.bytes if isinstance(stage, TensorCoreStage) else 0
    shared_bytes = placed + int(kernel.attrs.get("dyn_shared_memory_buf", 0))
    return DeviceSource(text, str(kernel.attrs["global_symbol"]), arguments, shared_bytes)


class _Eraser:
    def __init__(self, traced: Traced) -> None:
        self._function, self._scope = traced.function, traced.scope
        tensors = [each for each in self._scope.program.parameters if each.dtype == "tensor"]
        given = self._scope.parameters
        self._bytes = {given[each.key].data: tirx.decl_buffer((1,), "uint8", each.name) for each in tensors}
        self._tensor_maps: dict[tirx.Var, PrimExpr] = {}
        self._base, self._analyzer = tirx.Var("smem_base", "int32"), tvm.arith.Analyzer()
        self._words = {
            buffer: tirx.decl_buffer((math.prod(map(int, buffer.shape[:-1])),), "uint32", buffer.name, scope="local")
            for buffer in self._scope.fragments
        }

    def function(self) -> tirx.PrimFunc:
        # Calls go first, because a reference looks like a load.
        body, function = self._function.body, self._function
        body = tirx.stmt_functor.ir_transform(body, None, self._call_or_name, ["tirx.Call", "tirx.Bind"])
        kinds = [
            "tirx.SBlock",
            "tirx.AllocBuffer",
            "tirx.For",
            *(["tirx.BufferLoad", "tirx.BufferStore"] if self._scope.placed else []),
        ]
        body = tirx.stmt_functor.ir_transform(body, None, self._statement, kinds)
        buffers = {handle: self._bytes[buffer.data] for handle, buffer in function.buffer_map.items()}
        return tirx.PrimFunc(function.params, body, function.ret_type, buffers, function.attrs)

    def _call_or_name(self, node: Any) -> Any:
        if isinstance(node, tirx.Call):
            return self._call(node)
        if str(node.var.dtype) == "handle":
            # A tensor map must be used as the parameter that TileLang makes of it: a copy would lie in local memory.
            self._tensor_maps[node.var] = node.value
            return tirx.Evaluate(0)
        if isinstance(node.value, tirx.Call) and not node.value.op.name.startswith("tirx."):
            return None
        # TileLang's prover would expand each name into its value, which takes exponential time on a chain of them.
        # A call of a nameless function hides the value, and is printed as a pair of parentheses.
        return tirx.Bind(node.var, T.call_extern(node.var.dtype, "", node.value))

    def _call(self, call: Any) -> PrimExpr | None:
        name = call.op.name.removeprefix(PREFIX)
        if name == call.op.name:
            # TileLang's own operations, such as the one that makes a tensor map, may name a tensor too.
            return tirx.Call(call.dtype, call.op, [self._value(arg) for arg in call.args])
        refs = INTRINSICS[name].operands if name in INTRINSICS else [None] * len(call.args)
        args = [self._reference(arg, ref) if ref else self._value(arg) for arg, ref in zip(call.args, refs)]
        return T.call_extern("handle" if str(call.dtype) in ("", "void") else call.dtype, f"gq_{name}", *args)

    def _value(self, value: Any) -> PrimExpr:
        if not isinstance(value, tirx.Var):
            return value
        return self._bytes[value].data if value in self._bytes else self._tensor_maps.get(value, value)

    def _reference(self, element: Any, ref: Ref) -> PrimExpr:
        buffer, indices = element.buffer, list(element.indices)
        if buffer in self._scope.placed:
            return self._address(buffer, indices, ref.unit)
        if buffer in self._words:
            element = self._words[buffer][_row_major(buffer, indices[:-1])]
        return T.access_ptr(element, "rw")

    def _address(self, buffer: Buffer, indices: list[PrimExpr], unit: int = 1) -> PrimExpr:
        """Each axis is scaled by itself, so that an address in larger units needs no division at run time."""
        placed, unit_bits = self._scope.placed[buffer], 8 * unit
        address = self._base // unit + placed.offset // unit
        for axis, index in enumerate(indices):
            bits = math.prod(map(int, buffer.shape[axis + 1 :])) * placed.bits
            address += index * (bits // unit_bits) if bits % unit_bits == 0 else index // (unit_bits // bits)
        return self._analyzer.simplify(address)  # it gathers the constants, which then become part of the instruction

    def _statement(self, node: Any) -> Any:
        if isinstance(node, tirx.For):
            if node.kind == tirx.ForKind.UNROLLED and self._scope.dialect.marks_unrolled_loops:
                named(node.loop_var.name + UNROLLED, node.loop_var)
            return None
        if isinstance(node, tirx.AllocBuffer):
            return tirx.AllocBuffer(self._words[node.buffer]) if node.buffer in self._words else None
        if isinstance(node, tirx.SBlock):
            kept = [each for each in node.alloc_buffers if each not in self._scope.placed]
            body = node.body
            if len(kept) < len(node.alloc_buffers):
                body = tirx.SeqStmt(
                    [tirx.Bind(self._base, T.call_extern("int32", "gq_shared_base")), *_statements(body)]
                )
            return tirx.SBlock(node.iter_vars, [], [], node.name_hint, body, None, kept, [], node.annotations)
        if node.buffer not in self._scope.placed:
            return None
        address, dtype = self._address(node.buffer, list(node.indices)), str(node.buffer.dtype)
        if isinstance(node, tirx.BufferLoad):
            return T.call_extern(dtype, f"gq_ld_shared_{dtype}", address)
        return tirx.Evaluate(T.call_extern("handle", "gq_st_shared", address, node.value))


def _statements(body: Any) -> list[Any]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _row_major(buffer: Buffer, indices: list[PrimExpr]) -> PrimExpr:
    flat = tirx.const(0, "int32")
    for index, extent in zip(indices, buffer.shape):
        flat = flat * extent + index
    return flat
