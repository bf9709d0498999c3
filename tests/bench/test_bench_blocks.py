"""The benchmark of whole blocks. The peers need a GPU, so here their glue drives GEMMs that torch imitates."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.checking import THOROUGH

import garrison_dsl as gq
from garrison_dsl.bench import block_peers, blocks
from garrison_dsl.bench.block_workloads import BLOCK_WORKLOADS, WEIGHTS
from garrison_dsl.cli import main
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.runtime.preparation import held_bytes
from garrison_dsl.tensors import random_inputs

SMALL = {"M": 3, "E": 4, "J": 2, "K": 128, "I": 128, "N": 64}
DIMS = ["--target", "cpu", "--dims", "M=3,K=128,I=128"]


@pytest.mark.skipif(not THOROUGH, reason="it compiles each block; set GARRISON_THOROUGH=1")
@pytest.mark.parametrize("name", BLOCK_WORKLOADS)
def test_a_run_checks_and_times_each_cell(name, tmp_path, capsys):
    dims = "N=64" if name == "layer" else "E=4,J=2"
    assert main(["bench", "--workload", name, *DIMS, dims, "--json", str(tmp_path / "times.json")]) == 0
    results = json.loads((tmp_path / "times.json").read_text())["results"]
    assert len(results) == len(BLOCK_WORKLOADS[name].models) and f"{name} (" in capsys.readouterr().out
    assert all(0 < each["entries"]["Garrison"]["relative_error"] < 0.01 for each in results)


@pytest.mark.parametrize(("dims", "words"), [("J=9,E=4", "J=9 of E=4"), ("M=0", "size of 0"), ("Z=1", "no such size")])
def test_bad_sizes_are_named(dims, words, capsys):
    assert main(["bench", "--workload", "moe", "--target", "cpu", "--dims", dims]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("model", BLOCK_WORKLOADS["moe-skewed"].models, ids=lambda model: model.weights)
def test_skewed_routing_gives_a_tenth_of_the_experts_half_of_the_tokens(model):
    experts, slots = model.sizes["E"], model.sizes["J"]
    for is_skewed, share in ((False, 0.1), (True, 0.5)):
        ids = blocks.routing(4096, slots, experts, is_skewed, 0)
        assert (ids.sort().values.diff() > 0).all() and len(ids.unique()) == experts
        assert float((ids < round(experts / 10)).float().mean()) == pytest.approx(share, abs=0.015)


def test_a_mixture_of_experts_is_three_launches_and_its_floor_counts_the_experts_that_are_met():
    model = BLOCK_WORKLOADS["moe"].models[1].resized({"M": 1})
    kernel = gq.loads(model.text).kernel()._ir
    request = blocks.Request(kernel, TARGETS["sm90"], {name: model.sizes[name] for name in "EKI"}, {"M": 1}, WEIGHTS)
    chain = blocks.Chain(kernel, tuple(map(blocks.plans.emitted, blocks.requests_of(request))))
    weights = dict.fromkeys(["gate", "up", "down"], SimpleNamespace(shape=(128, 768, 2048), nbytes=128 * 811008))
    floor = blocks._floor(chain, weights, [{"x": [0], "ids": torch.arange(8)}])
    assert len(chain.programs) == 3 and floor == pytest.approx(8 * 3 * 811008 / 3e6)


def values(operand, rows):
    codes, scales = operand
    return codes.float() * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)


def masked(a, b, d, masked_m, expected_m):
    assert a[1].stride() == (a[1][0].numel(), 1, a[1].shape[1]) and masked_m.dtype == torch.int32
    is_valid = torch.arange(d.shape[1])[:, None] < masked_m[:, None, None]
    d.copy_(torch.where(is_valid, values(a, 1) @ values(b, 128).mT, torch.nan))


def contiguous(a, b, d, grouped_layout):
    """The first row of each 128 names the expert of them all."""
    assert a[1].stride() == (1, len(d)) and grouped_layout.dtype == torch.int32
    d.copy_((values(a, 1).unflatten(0, (-1, 128)) @ values(b, 128)[grouped_layout[::128]].mT).flatten(0, 1))


@pytest.mark.parametrize("tokens", [5, 300])
def test_the_glue_around_deepgemm_computes_the_block(tokens, monkeypatch):
    library = SimpleNamespace(fp8_m_grouped_gemm_nt_masked=masked, m_grouped_fp8_gemm_nt_contiguous=contiguous)
    library._C = SimpleNamespace(set_pdl=bool)
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    sizes = SMALL | {"M": tokens, "K": 384, "I": 256}
    model = BLOCK_WORKLOADS["moe-fp8"].models[0].resized(sizes)
    given = random_inputs(gq.loads(model.text).kernel()._ir, sizes)
    x, p, ids = given["x"], given["p"], blocks.routing(tokens, 2, 4, True, 0)
    found = block_peers._deep_gemm(model, given, {})(x, ids.flatten(), p)()
    gate, up, down = (given[name].dequantize() for name in ("gate", "up", "down"))
    each = (F.silu(x.float() @ gate.mT) * (x.float() @ up.mT)) @ down.mT
    wanted = (each[ids, torch.arange(tokens)[:, None]] * p.view(-1, 2, 1)).sum(1)
    assert ((found - wanted).norm(dim=1) < 0.08 * wanted.norm(dim=1)).all()


def test_weights_that_are_packed_together_count_once():
    spec = gq.loads("""use std.scaled
    kernel f(x: bfloat16[M, K], gate: int4_group[N, K], up: int4_group[N, K]) -> y: bfloat16[M, N] {
      y[m, n] = silu(sum[k](x[m, k] * gate[n, k])) * sum[k](x[m, k] * up[n, k])
    }""")
    gate, up = (spec.format("int4_group").quantize(torch.randn(512, 512)) for _ in range(2))
    tensors = spec.kernel().prepare(gate=gate, up=up).tensors.values()
    assert held_bytes(*tensors) == 2 * (gate.nbytes + up.nbytes)  # the CPU keeps the stored fields too
