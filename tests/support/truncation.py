"""A GEMM that truncates as tensor cores do. The emulator rounds to nearest, which is kinder to a checker."""

import torch

from garrison_dsl.tensors.codes import binary_exponent, power_of_two


def truncating_product(a, b, instruction):
    """`a @ b.T` in float64. The operands are rounded to a 16-bit carrier, and their depth is a multiple of 128."""
    if instruction.bits == 16:
        a, b = (each.to(getattr(torch, str(instruction.a_type))) for each in (a, b))
    a, b = a.double(), b.double()
    if instruction.accumulator_bits < 24:
        return torch.stack([_in_short_runs(row, b, instruction) for row in a])
    total = torch.zeros(len(a), len(b), dtype=torch.float64)
    for part in torch.einsum("mik,nik->imn", *(each.unflatten(1, (-1, instruction.k)) for each in (a, b))):
        total = ((total + part).view(torch.int64) & -(1 << 29)).view(torch.float64)  # float32, towards zero
    return total


def _in_short_runs(row, b, instruction):
    """An instruction lines its products and its accumulator up with the largest, and drops the bits that fall out."""
    runs = (row * b).unflatten(1, (-1, 128))
    partial = torch.zeros_like(runs[..., :1])
    for products in runs.split(instruction.k, -1):
        terms = torch.cat([partial, products], -1)
        last_place = _last_place(terms.abs().amax(-1, keepdim=True), instruction)
        partial = (terms / last_place).trunc().sum(-1, keepdim=True) * last_place
        last_place = _last_place(partial, instruction)
        partial = (partial / last_place).trunc() * last_place
    return partial.sum((1, 2))


def _last_place(values, instruction):
    return power_of_two(binary_exponent(values).clamp(min=-900) + 1 - instruction.accumulator_bits)
