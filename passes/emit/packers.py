"""The launches of `prepare`. No tiling enters them."""

from __future__ import annotations

from garrison_dsl.ir.expr import Int
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.types import INT32
from garrison_dsl.passes.emit.maps import map_launches
from garrison_dsl.passes.emit.signatures import Signature
from garrison_dsl.passes.select.encoding import encoding_of
from garrison_dsl.plan.encoding import Elementwise
from garrison_dsl.plan.launch import FAULTS, GROUPS, ORDER, Launch, Preparation, Scratch
from garrison_dsl.plan.packing import CARRIER_OVERFLOWS, WHOLE_OVERFLOWS, Packing, Recipe
from garrison_dsl.plan.results import Packed
from garrison_dsl.plan.stages import PackStage


def preparation(plan: Packed) -> Preparation:
    if not plan.packings:
        return Preparation()
    reader = _group_reader(plan)
    scaled_late = any(operand.late for operand in plan.b_operands)
    results = [Scratch(FAULTS, Int(4), zeroed=True)]
    if reader:
        results.append(Scratch(ORDER, plan.b_operands[0].along.extent * 4))
    results += [Scratch(packing.key, Int(packing.bytes)) for packing in plan.packings]
    return Preparation(
        group_reader=reader,
        packers=tuple(_packer(plan, f"pack{n}", *each) for n, each in enumerate(zip(plan.recipes, plan.packings))),
        results=tuple(results),
        overflow_faults=CARRIER_OVERFLOWS | (WHOLE_OVERFLOWS if scaled_late else 0),
    )


def tensors_of(plan: Packed) -> dict[str, Tensor]:
    """The kernel's tensors, and the order into which preparation sorts an axis."""
    tensors = dict(plan.tensors)
    if plan.gemms:
        tensors[ORDER] = Tensor(ORDER, Format.plain(INT32, 1), (plan.b_operands[0].along.extent,))
    return tensors


def _group_reader(plan: Packed) -> Launch | None:
    operand = plan.b_operands[0]
    if operand.group_index is None:
        return None
    tensor = Tensor(GROUPS, Format.plain(INT32, 1), (operand.along.extent,))
    encoding = encoding_of(Elementwise(tensor, (operand.along,), operand.group_index))
    (launch,), _ = map_launches("read_groups", encoding, plan.request.target, {**plan.tensors, GROUPS: tensor})
    return launch


def _packer(plan: Packed, name: str, recipe: Recipe, packing: Packing) -> Launch:
    signature = Signature(tensors_of(plan))
    signature.read(recipe.code, recipe.faults, *(field.code for field in recipe.group_fields))
    signature.tensor(packing.key, written=True)
    signature.tensor(FAULTS, written=True)
    return signature.launch(name, PackStage(recipe, packing), Int(packing.tiles.size), exact=True)
