"""Converted layers among torch's own machinery."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support.checking import GPU, THOROUGH, cases, device_of
from support.ranks import run_two_ranks
from support.training import Experts, assert_meets_the_scheme, converted, linear, step, text_of, uneven
from torch.utils.checkpoint import checkpoint

import garrison_dsl as gq
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.training import passes

ROW = text_of("fp8_row")
thorough = pytest.mark.skipif(not THOROUGH, reason="needs GARRISON_THOROUGH=1")


def inputs(tokens=200, place="cpu", dtype=torch.bfloat16):
    return [uneven(tokens, width, seed=width).to(device_of(place), dtype) for width in (256, 160)]


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that have run."""
    names, call = [], passes._call
    monkeypatch.setattr(passes, "_call", lambda kernel, values: names.append(kernel._ir.name) or call(kernel, values))
    return names


def test_a_model_keeps_its_parameters_and_its_keys():
    model = torch.nn.Sequential(linear(bias=True), torch.nn.Linear(160, 8), Experts())
    before = dict(model.named_parameters())
    gq.training.convert_(model, "fp8_row", lambda module, name: name != "1")
    assert list(model.state_dict()) == list(before) and all(p is before[n] for n, p in model.named_parameters())
    assert "scheme=fp8_row" in repr(model[0]) and type(model[1]) is torch.nn.Linear
    gq.training.convert_(model[0], "mxfp8")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert "scheme=mxfp8" in repr(other[0]) and other[2].forward.module is other[2]


@pytest.mark.parametrize(("place", "_"), cases([0], (), ["cpu", "sm90"]))
def test_autocast_quantizes_float32_weights_and_adds_their_gradient_in_place(place, _):
    layer = converted(linear(bias=True, dtype=torch.float32), ROW, place, accumulate_in_place=True)
    x, dy = inputs(place=place)
    bias, layer.bias.data = layer.bias.detach().clone(), torch.zeros_like(layer.bias)
    with torch.autocast(x.device.type, torch.bfloat16):
        y, dx, dw = step(layer, x.float(), dy)
        assert y.dtype == torch.bfloat16 and dw.dtype == dx.dtype == torch.float32
        assert_meets_the_scheme(ROW, x, layer.weight, dy, (y, dx.bfloat16(), dw))
        once, layer.bias.data = dw.clone(), bias
        layer.weight.register_hook(lambda gradient: None if gradient is None else pytest.fail("autograd added it"))
        biased = layer(x.float().view(2, 100, 256))
    biased.backward(dy.view(2, 100, 160))
    assert layer.weight.grad is dw
    torch.testing.assert_close(dw, 2 * once, rtol=1e-6, atol=0)
    torch.testing.assert_close(layer.bias.grad, 2 * dy.float().sum(0))
    assert ((biased.view(200, 160) - (y + bias)).abs() <= 2**-7 * (y.abs() + bias.abs())).all()


def test_a_weight_is_quantized_once_for_each_step(calls):
    layer, (x, dy) = converted(linear(), ROW), inputs()
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.01, fused=True)
    for _ in range(3):
        calls.clear()
        for _ in range(3):
            results = step(layer, x, dy)
        assert_meets_the_scheme(ROW, x, layer.weight, dy, results)
        optimizer.step()
    assert calls.count("quantize_w") == 1 and calls.count("quantize_x") == calls.count("quantize_dy") == 3


@pytest.mark.parametrize("change", ["data", "in place", "load", "new data", "data, around an evaluation"])
def test_changed_weights_are_seen(change):
    layer, other, (x, dy) = converted(linear(), ROW), converted(linear(seed=2), ROW), inputs()
    if change == "data":
        step(layer, x, dy)
    else:
        layer.train("evaluation" not in change)(x)
    with torch.no_grad():
        if change == "load":
            layer.load_state_dict(other.state_dict())
        elif change == "new data":
            layer.weight.data = other.weight.data.clone()
        else:
            (layer.weight if change == "in place" else layer.weight.data).copy_(other.weight)
    assert_equal(step(layer.train(), x, dy), step(other, x, dy))


def test_only_quantized_activations_are_saved():
    layer, (x, _), saved = converted(linear(), ROW), inputs(256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each), lambda each: each):
        layer(x.requires_grad_())
    assert sum(each.nbytes for each in saved if each is not layer.weight) == x.numel() + 4 * 256


@thorough
def test_only_the_gradients_that_are_needed_are_computed(calls):
    layer, (x, dy) = converted(linear(), ROW), inputs()
    _, dx, dw = step(layer, x, dy)
    calls.clear()
    assert_equal(torch.autograd.grad(layer(x), layer.weight, dy)[0], dw)
    assert_equal(step(layer.requires_grad_(False), x, dy)[1], dx)
    assert calls.count("input_gradient") == calls.count("weight_gradient") == 1


@pytest.mark.parametrize(("place", "name"), cases(["fp8_row", "nvfp4"], ["fp8_row"], ["cpu"]))
def test_checkpointing_and_offloading_change_no_bit(place, name):
    layer, (x, dy) = converted(linear(), text_of(name), place), inputs(place=place)

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            return layer(x)

    def gradients(function):
        torch.manual_seed(0)
        own, layer.weight.grad = x.clone().requires_grad_(), None
        function(own).backward(dy)
        return own.grad, layer.weight.grad

    assert_equal(gradients(lambda x: checkpoint(layer, x, use_reentrant=False)), gradients(layer))
    assert_equal(gradients(offloaded), gradients(layer))
    if THOROUGH:  # its first pass records no gradient, which takes other quantizers
        assert_equal(gradients(lambda x: checkpoint(layer, x, use_reentrant=True)), gradients(layer))


@pytest.mark.parametrize(("place", "_"), cases([0], [0], ["cpu", "sm90"] if THOROUGH else ["cpu"]))
def test_any_number_of_tokens_runs_the_same_programs(place, _, monkeypatch):
    loaded, load = [], Machine.load
    monkeypatch.setattr(Machine, "load", lambda machine, program: loaded.append(program) or load(machine, program))
    layer = converted(linear(), ROW, place)
    step(layer, *inputs(700, place))
    first = set(loaded)
    x, dy = inputs(1100, place)
    assert_meets_the_scheme(ROW, x, layer.weight, dy, step(layer, x, dy))
    assert len(loaded) > len(first) and set(loaded) == first
    y, dx, dw = step(layer, *inputs(0, place))
    assert y.shape == (0, 160) and dx.shape == (0, 256) and not dw.any()


@pytest.mark.parametrize(
    ("place", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=thorough),
        pytest.param("gpu", "inductor", marks=GPU.marks),
    ],
)
def test_one_compiled_graph_serves_any_number_of_tokens(place, backend):
    layer = converted(linear(), ROW, place)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    for number, tokens in enumerate((200, 384, 77)):
        x, dy = inputs(tokens, place)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = step(compiled, x, dy)
        assert_equal(results, step(layer, x, dy))
        optimizer.step()


@pytest.mark.gpu
@GPU.marks[0]
def test_each_replay_of_a_cuda_graph_quantizes_the_weight():
    layer, (x, dy), graph = converted(linear(), ROW, "gpu"), inputs(256, "gpu"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(layer.eval(), x, dy)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = step(layer.train(), x, dy)
    layer.weight.data.neg_()
    graph.replay()
    assert_meets_the_scheme(ROW, x, layer.weight, dy, results)


def routed(tokens, place):
    """Expert 1 gets no token, expert 0 more than a K tile, and some slots name no expert."""
    ids = torch.stack([torch.zeros(tokens), torch.arange(tokens) % 2 + 2], 1).long()
    tensors = uneven(tokens, 128, seed=7).bfloat16(), ids, uneven(tokens, 2, seed=8).sigmoid().bfloat16()
    return [each.to(device_of(place)) for each in tensors]


def expert_by_expert(module, text, place, x, ids, weights):
    """With a converted linear layer for each matrix, over views of the module's parameters."""

    def project(name, expert, rows):
        weight, bias = getattr(module, name)[expert], getattr(module, f"{name}_bias", None)
        weight = weight.T if module.is_transposed else weight
        layer = converted(linear(*weight.T.shape), text, place)
        y = torch.func.functional_call(layer, {"weight": weight}, rows)
        return y if bias is None else (y + bias[expert].float()).to(y.dtype)

    y = x.new_zeros(*ids.shape, x.shape[1])
    for expert in range(len(module.down_proj)):
        chosen = (ids == expert).nonzero(as_tuple=True)
        y[chosen] = project("down_proj", expert, module._apply_gate(project("gate_up_proj", expert, x[chosen[0]])))
    return (y * weights[..., None]).sum(1)


def results_of(function, module, x, ids, weights):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = function(x, ids, weights)
    return y, *torch.autograd.grad(y, (x, weights, *module.parameters()), uneven(*y.shape, seed=9).to(y))


@pytest.mark.parametrize(("place", "kind"), cases(["plain", "transposed with biases"], (), ["cpu", "sm90"]))
def test_experts_train_as_linear_layers_would(place, kind):
    text, module = text_of("fp8_block"), Experts(transposed=kind != "plain", bias=kind != "plain")
    given = routed(150, place)
    got = results_of(converted(module, text, place), module, *given)
    expected = results_of(lambda *given: expert_by_expert(module, text, place, *given), module, *given)
    for own, other in zip(got, expected):
        # Another tiling can move a last bit, and so the next operand's rounding.
        assert (own - other).abs().max() <= 0.02 * other.abs().max() and (own - other).norm() <= 2e-3 * other.norm()
    assert not got[3][1].any()


@pytest.mark.parametrize(("place", "dynamic"), cases([True, False], (), ["cpu"]))
def test_experts_compile_whole(place, dynamic):
    module = converted(Experts(), text_of("fp8_block"), place)
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (150, 40):
        given = routed(tokens, place)
        assert_equal(results_of(compiled, module, *given), results_of(module, module, *given))
    assert not any(each.any() for each in results_of(module, module, *routed(0, place)))


@thorough
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_a_model_of_transformers_gets_nearly_its_own_gradients(family):
    transformers = pytest.importorskip("transformers", "5.19")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 32, "vocab_size": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 4}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes, **counts, num_local_experts=4)
    plain, tokens = getattr(transformers, f"{family}ForCausalLM")(config), torch.randint(64, (2, 40))
    model = copy.deepcopy(plain)
    gq.training.convert_(model, "fp8_block", lambda module, name: name.endswith("experts"))
    for each in (plain, model):
        each(tokens, labels=tokens).loss.backward()
    for (name, own), other in zip(model.named_parameters(), plain.parameters()):
        assert (own.grad - other.grad).norm() < 0.12 * other.grad.norm(), name
        assert "experts" not in name or not torch.equal(own.grad, other.grad)


@thorough
def test_two_ranks_train_as_one(tmp_path):
    for training in (True, False):  # so that neither rank has to compile
        layer = converted(linear(128, 128, dtype=torch.float32), ROW, accumulate_in_place=True)
        gq.training.warmup(layer.train(training))
    run_two_ranks(Path(__file__).with_name("training_rank.py"), tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gq.training.convert_(linear(), "fp8"), "'fp8' is not a scheme(.|\n)*fp8_block, fp8_row, mxfp8, nvfp4"),
        (lambda: gq.training.convert_(linear(), "absent.gq"), "absent.gq"),
        (lambda: gq.training.convert_([linear()], "fp8_row"), "has no layers"),
        (lambda: gq.training.convert_(linear(), "fp8_row", "head"), "the filter cannot be"),
        (lambda: gq.training.convert_(torch.nn.ReLU(), "fp8_row"), "no torch.nn.Linear to convert"),
        (lambda: gq.training.convert_(linear().double(), "fp8_row"), "cannot train with"),
        (lambda: gq.training.explain(linear()), "no converted layer"),
        (lambda: gq.training.explain(converted(linear(), ROW), -1), "tokens cannot be -1"),
        (lambda: gq.training.warmup(converted(linear(), ROW), dtype=torch.int8), "inputs of torch.int8"),
        (lambda: converted(linear(), ROW)(torch.ones(2, 128)), "takes 256 features"),
        (lambda: converted(linear(), ROW)(torch.ones(2, 256).double()), "input is torch.float64"),
        (lambda: converted(linear(), ROW, accumulate_in_place=True)(inputs()[0]), "only in float32"),
        (lambda: converted(Experts(), ROW)(*routed(4, "cpu")[:2], torch.ones(4)), "cannot take the shapes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(gq.Error, match=message):
        call()
