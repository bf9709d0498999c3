"""The C++ of an exported library's four functions. It does in C++ what `runtime.launch` does in Python."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from garrison_dsl.export.interface import ALIGNMENT, Argument, Interface, Variant
from garrison_dsl.ir.expr import COMPARISONS, Expr, Int, Op, Size, constant, op, product, substitute
from garrison_dsl.ir.lowered import MOST_INDEX, Register
from garrison_dsl.ir.program import Program, Scratch
from garrison_dsl.ir.types import BFLOAT16, ElementType, IntType
from garrison_dsl.passes.emit import GROUPS
from garrison_dsl.plan.packing import CARRIER_OVERFLOWS, RECIPE_FAILS, WHOLE_OVERFLOWS
from garrison_dsl.plan.results import ORDER
from garrison_dsl.templates.packer import FAULTS
from garrison_dsl.templates.tuned.work import SPLIT_K
from garrison_dsl.templates.writer import BLOCKS

SIGNATURE = "(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)"


def usages(interface: Interface) -> dict[str, str]:
    packed = ["packed: uint8[packed_bytes]"] * bool(interface.packed_bytes)
    run = [*map(str, (*interface.inputs, *interface.outputs)), *packed, "workspace: uint8[workspace_bytes]"]
    return {
        "packed_bytes": "packed_bytes()",
        "prepare": f"prepare({', '.join([*map(str, interface.weights), *packed])})",
        "workspace_bytes": f"workspace_bytes({', '.join(interface.sizes)})",
        "run": f"run({', '.join(run)})",
    }


def program_symbol(number: int) -> str:
    return f"gq_program{number}"


def entry_points(interface: Interface) -> str:
    writer, has_packed = _Writer(interface), bool(interface.packed_bytes)
    counts = {
        "packed_bytes": 0,
        "prepare": len(interface.weights) + has_packed,
        "workspace_bytes": len(interface.sizes),
        "run": len(interface.inputs) + len(interface.outputs) + has_packed + 1,
    }
    bodies = [_returning(f"{interface.packed_bytes}"), writer.prepare(), writer.workspace_bytes(), writer.run()]
    on_cpu = interface.plan.request.target.backend == "cpu"
    lines = ['#include "garrison/exported.h"', *(["#include <omp.h>"] * on_cpu)]
    lines += [f'extern "C" int {program_symbol(number)}{SIGNATURE};' for number in range(len(interface.programs))]
    for (name, usage), body in zip(usages(interface).items(), bodies):
        lines.append(f'\nextern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_{name}{SIGNATURE} {{')
        lines.append(f'  GqCall call("{usage}", {"kDLCPU" if on_cpu else "kDLCUDA"}, args);')
        lines.append(f'  if (count != {counts[name]}) return -call.refuse("the number of arguments is wrong");')
        lines += [*(f"  {line}" for line in body), "  return 0;", "}"]
    return "\n".join(lines) + "\n"


class _Writer:
    def __init__(self, interface: Interface) -> None:
        self.interface, self.programs = interface, interface.programs
        self.sizes: dict[Expr, Expr] = {Size(name): Size(f"size{n}") for n, name in enumerate(interface.sizes)}

    def prepare(self) -> Iterator[str]:
        interface, plan = self.interface, self.interface.plan
        if not interface.packed_bytes:
            return
        yield from self._checks(interface.weights)
        yield _must(f'call.wrong_buffer({len(interface.weights)}, "packed", {interface.packed_bytes})')
        places = {**_places(interface.weights), **self._packed_places(len(interface.weights))}
        yield _must(f"call.clear({places[FAULTS]}, 4)")
        if interface.group_reader:
            yield from self._launch(interface.group_reader, {**places, GROUPS: places[ORDER]}, {})
            yield _must(f"call.sort_groups({places[ORDER]}, {constant(plan.b_operands[0].along.extent)})")
        for program in plan.preparation:
            yield from self._launch(program, places, {})
        serious = RECIPE_FAILS | CARRIER_OVERFLOWS | WHOLE_OVERFLOWS * any(each.late for each in plan.b_operands)
        yield "int faults = 0;"
        yield _must(f"call.read(&faults, {places[FAULTS]}, 4)")
        why = "some weights are not finite or are outside this kernel's range; export it with --in-place"
        yield f'if (faults & {serious}) return gq_fail("{why}");'

    def workspace_bytes(self) -> Iterator[str]:
        for number, name in enumerate(self.interface.sizes):
            yield _must(f'call.wrong_number({number}, "{name}", true)')
            yield f"const int64_t size{number} = call.integer({number});"
        yield from self._size_limits()
        for variant in self.interface.variants:
            yield f"if ({self._applies(variant)}) {{"
            yield from (f"  {line}" for line in (*_returning(self._c(self._workspace(variant)[1])), "return 0;"))
            yield "}"

    def run(self) -> Iterator[str]:
        interface = self.interface
        arguments = (*interface.inputs, *interface.outputs)
        for name, (number, axis, form) in interface.sizes.items():
            solved = f"(call.extent({number}, {axis}) - {form.constant}) / {form.terms[Size(name)]}"
            yield f"const int64_t {self._c(Size(name))} = {solved};"
        yield from self._size_limits()
        yield from self._checks(arguments)
        places, workspace = _places(arguments), len(arguments) + bool(interface.packed_bytes)
        if interface.packed_bytes:
            yield _must(f'call.wrong_buffer({len(arguments)}, "packed", {interface.packed_bytes})')
            places.update(self._packed_places(len(arguments)))
        yield f"if (!{self._c(interface.plan.row_count)}) return 0;"
        for variant in interface.variants:
            yield f"if ({self._applies(variant)}) {{"
            yield from (f"  {line}" for line in self._variant(variant, places, workspace))
            yield "}"

    def _variant(self, variant: Variant, places: dict[str, str], workspace: int) -> Iterator[str]:
        starts, total = self._workspace(variant)
        yield _must(f'call.wrong_buffer({workspace}, "workspace", {self._c(total)})')
        places = {**places, **{each.key: f"call.data({workspace}) + {self._c(start)}" for each, start in starts}}
        for scratch, _ in starts:
            yield from [_must(f"call.clear({places[scratch.key]}, {self._c(scratch.bytes)})")] * scratch.zeroed
        for output in self.interface.outputs if variant.plan.zeroes_output else ():
            size = product(*output.shape or (), Int(output.word.bits // 8))
            yield _must(f"call.clear({places[output.key]}, {self._c(size)})")
        for program in variant.plan.programs:
            yield from self._launch(program, places, self._launch_sizes(variant))
        yield "return 0;"

    def _launch_sizes(self, variant: Variant) -> dict[Expr, Expr]:
        plan, tiling = variant.plan, variant.plan.tiling
        if plan.tensor_cores is None:
            return {}
        blocks: Expr = Int(plan.request.target.sm_count * tiling.ctas_per_sm)
        if plan.tensor_cores.matrices.kind == "flat":
            tiles = op("cdiv", plan.row_count, tiling.block_m) * op("cdiv", plan.column.extent, tiling.block_n)
            blocks = op("min", blocks, tiles * tiling.split_k)
        return {Size(BLOCKS): blocks, Size(SPLIT_K): Int(tiling.split_k)}

    def _workspace(self, variant: Variant) -> tuple[list[tuple[Scratch, Expr]], Expr]:
        known, starts, end = self._launch_sizes(variant), [], Int(0)
        for scratch in variant.plan.scratch:
            size = substitute(scratch.bytes, known)
            starts.append((Scratch(scratch.key, size, scratch.zeroed), end))
            end = end + op("cdiv", size, ALIGNMENT) * ALIGNMENT
        return starts, end

    def _launch(self, program: Program, places: dict[str, str], known: dict[Expr, Expr]) -> Iterator[str]:
        # Registers, because a Size could have the name of one of the spec's.
        named, blocks = {**known, Size(BLOCKS): Register("blocks", "int64")}, substitute(program.blocks, known)
        yield f"if (const int64_t blocks = {self._c(blocks)}) {{"
        for number, (key, value) in enumerate(program.derived):
            yield f"  const int64_t derived{number} = {self._c(substitute(value, named))};"
            yield f'  if (derived{number} > {MOST_INDEX}) return gq_fail("the call is too large; split the batch");'
            named[Size(key)] = Register(f"derived{number}", "int64")
        values = [places.get(each.key) or self._c(substitute(Size(each.key), named)) for each in program.parameters]
        values += [
            "blocks",
            *["int64_t(omp_get_max_threads())"] * (self.interface.plan.request.target.backend == "cpu"),
        ]
        yield "  " + _must(f"call.launch({program_symbol(self.programs.index(program))}, {{{', '.join(values)}}})")
        yield "}"

    def _checks(self, arguments: Sequence[Argument]) -> Iterator[str]:
        for number, each in enumerate(arguments):
            if each.shape is None:
                yield _must(f'call.wrong_number({number}, "{each.key}", {int(each.dtype == "int64")})')
                if isinstance(each.word, IntType) and each.word.bits < 64:
                    low, high, value = each.word.lowest, each.word.largest, f"call.integer({number})"
                    refusal = f'return -call.refuse("{each.key} must be from {low} to {high}");'
                    yield f"if ({value} < {low}LL || {value} > {high}LL) {refusal}"
            else:
                shape, code = ", ".join(map(self._c, each.shape)), _type_code(each.word)
                yield _must(f'call.wrong_tensor({number}, "{each.key}", {code}, {each.word.bits}, {{{shape}}})')

    def _size_limits(self) -> Iterator[str]:
        for size in (*map(Size, self.interface.sizes), self.interface.plan.row_count):
            refusal = 'return -call.refuse("a size is negative or too large");'
            yield f"if (uint64_t({self._c(size)}) > {MOST_INDEX}) {refusal}"

    def _packed_places(self, number: int) -> dict[str, str]:
        return {key: f"call.data({number}) + {start}" for key, start in self.interface.packed.items()}

    def _applies(self, variant: Variant) -> str:
        return "true" if variant.most_rows is None else f"{self._c(variant.plan.row_count)} <= {variant.most_rows}"

    def _c(self, expr: Expr) -> str:
        return _c_integer(substitute(expr, self.sizes))


def _c_integer(expr: Expr) -> str:
    match expr:
        case Int(value):
            return f"int64_t({value})"
        case Size(name) | Register(name):
            return name
        case Op("cdiv", (a, b)):
            return _c_integer((a + b - 1) // b)
        case Op("%", (a, b)):
            return _c_integer(a - a // b * b)
        case Op(name, (a, b)) if name in ("+", "-", "*", *COMPARISONS):
            return f"int64_t({_c_integer(a)} {name} {_c_integer(b)})"
        case Op("where", (condition, a, b)):
            return f"({_c_integer(condition)} ? {_c_integer(a)} : {_c_integer(b)})"
        case Op("//" | "min" | "max" as name, (a, b)):
            return f"{'gq_floor_divide' if name == '//' else f'std::{name}'}({_c_integer(a)}, {_c_integer(b)})"
    raise AssertionError(f"not an expression of sizes: {expr}")


def _places(arguments: Sequence[Argument]) -> dict[str, str]:
    readers = {"int64": "integer", "float64": "real"}
    return {
        each.key: f"call.{readers[each.dtype] if each.shape is None else 'data'}({n})"
        for n, each in enumerate(arguments)
    }


def _type_code(word: ElementType) -> str:
    if isinstance(word, IntType):
        return "kDLInt" if word.signed else "kDLUInt"
    return "kDLBfloat" if word == BFLOAT16 else "kDLFloat" if word.bits > 8 else f"kDL{str(word).capitalize()}"


def _must(step: str) -> str:
    return f"if ({step}) return -1;"


def _returning(value: str) -> list[str]:
    return ["result->type_index = kTVMFFIInt;", f"result->v_int64 = {value};"]
