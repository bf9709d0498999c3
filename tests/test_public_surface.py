"""docs/python.md lists exactly the public names, commands, flags and environment variables."""

import argparse
import inspect
import os
import re

import pytest
import torch
from support.command import ROOT
from support.manual import blocks

import garrison_dsl as gq
from garrison_dsl.cli.entry import _parser

CONSTRUCTED = ("QuantLinear", "QuantExperts", "QuantMLP", "QuantMoE", "ColwiseParallel", "RowwiseParallel")
CONSTRUCTED += ("GarrisonConfig",)


def signature(function):
    shown = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in shown.parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def instances():
    """Attributes that a constructor sets do not show on a class."""
    spec = gq.load(ROOT / "examples/linear.gq")
    w, experts = (spec.format("mxfp4").quantize(torch.ones(shape)) for shape in ((32, 32), (1, 32, 32)))
    prepared, layers = spec.kernel().prepare(w=w), (gq.nn.QuantLinear(w), gq.nn.QuantExperts(experts))
    layers += (gq.nn.QuantMLP(layers[0], layers[0]), gq.nn.QuantMoE(layers[1], layers[1]))
    every = (gq.Error(), spec, w.format, w, spec.kernel(), prepared, prepared.tensors["w"], *layers)
    return {
        type(each): each
        for each in (*every, gq.nn.ColwiseParallel(), gq.nn.RowwiseParallel(), gq.hf.GarrisonConfig("nf4"))
    }


def members(instance):
    inherited = {*dir(Exception()), *dir(torch.nn.Module()), "src_data_rank", "reset_parameters"} - {"forward", "to"}
    inherited |= {"to"} if isinstance(instance, torch.nn.Module) else set()
    inherited |= {*dir(gq.hf.GarrisonConfig.__base__), "quant_method"}
    for name in dir(instance):
        if not name.startswith("_") and name not in inherited:
            value = getattr(instance, name)
            yield name + (signature(value) if inspect.isroutine(value) else "")


def python_lines():
    examples = instances()
    packages = {f"gq.{name}": getattr(gq, name) for name in ("nn", "checkpoints", "hf", "training")}
    for prefix, module in {"gq": gq, **packages}.items():
        for name in module.__all__:
            value = getattr(module, name)
            is_called = name in CONSTRUCTED or not inspect.isclass(value)
            yield f"{prefix}.{name}{signature(value) if is_called else ''}"
            if inspect.isclass(value) and (listed := ", ".join(members(examples[value]))):
                yield f"    {listed}"


def command_lines():
    (commands,) = (each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        words = (each.option_strings[-1] if each.option_strings else each.metavar for each in parser._actions)
        yield " ".join(["garrison", name, *(word for word in words if word != "--help")])


def variables():
    folders = os.walk(ROOT / "garrison_dsl", followlinks=True)
    files = [ROOT / folder / name for folder, _, names in folders for name in names if name.endswith((".py", ".h"))]
    pattern = r"""(?:environ(?:ment)?(?:\.get\(|\[)|getenv\()["']([A-Z_]+)"""
    return sorted({name for file in files for name in re.findall(pattern, file.read_text())})


def surface():
    return "\n".join([*python_lines(), "", *command_lines(), "", *variables(), ""])


def test_the_list_is_exact():
    pytest.importorskip("transformers", "5.19")
    assert blocks("docs/python.md", "text") == [surface()]


def test_each_variable_is_explained():
    page = (ROOT / "docs/command.md").read_text()
    assert [name for name in variables() if f"`{name}`" not in page] == []
