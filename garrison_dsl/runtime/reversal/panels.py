"""Reading panels with torch: the packing kernel's stores, the other way round."""

from __future__ import annotations

import torch
from torch import Tensor

from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import PANEL, QUAD, RUN, PanelField, PanelPacking, PanelRecipe, planes_of
from garrison_dsl.tensors.codes import code_dtype


def codes_in_panels(tiles: Tensor, recipe: PanelRecipe, packing: PanelPacking, field: PanelField | None) -> Tensor:
    """From int32 `tiles[matrix, panel, K tile, word]`, int32 `codes[matrix, row, k or group]`, with padding."""
    column = torch.arange(PANEL, device=tiles.device)[:, None]
    if field:
        group = torch.arange(K_TILE // field.group_size, device=tiles.device)
        offsets = packing.field_offset(recipe.group_fields.index(field), field, group, column)
        codes = tiles.view(code_dtype(field.entry_bits))[..., offsets // (field.entry_bits // 8)].int()
        if field.bits < 32:
            codes = codes >> (group % field.in_an_entry * field.bits).int() & (1 << field.bits) - 1
    else:
        run = torch.arange(K_TILE // RUN, device=tiles.device)
        places = torch.stack([packing.word_offset(run, column, word) // 4 for word in range(recipe.bits)], -1)
        words = tiles[..., places].contiguous().view(torch.uint8).unflatten(-1, (recipe.bits, QUAD))
        quads = words.new_zeros(*words.shape[:-2], RUN // QUAD, QUAD)
        for plane in planes_of(recipe.bits):
            for quad in range(RUN // QUAD):
                word, shift = plane.place(quad)
                quads[..., quad, :] |= (words[..., word, :] >> shift & (1 << plane.width) - 1) << plane.first
        codes = quads.flatten(-3).int()
    return codes.transpose(2, 3).flatten(3, 4).flatten(1, 2)
