"""One QLoRA step on NF4 weights, with its gradients checked against the dequantized model's. Needs transformers.

python examples/qlora.py --rank 8
"""

import argparse
import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import garrison_dsl as gq

TEXT = "Garrison is a compiler that turns a short description of a number format into a fast matrix multiplication."
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}  # the two models round differently in every layer


class LoRA(torch.nn.Module):
    """A frozen layer plus a trained update of low rank, which starts at zero."""

    def __init__(self, base: gq.nn.QuantLinear, rank: int, device: torch.device) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Parameter(torch.randn(rank, base.in_features, device=device) / base.in_features**0.5)
        self.up = torch.nn.Parameter(torch.zeros(base.out_features, rank, device=device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + x @ self.down.T.to(x.dtype) @ self.up.T.to(x.dtype)


def add_adapters(model: PreTrainedModel, rank: int) -> None:
    gq.nn.quantize_(model.requires_grad_(False), "std.bnb.bnb4", lambda layer, name: name != "lm_head")
    for name, layer in list(model.named_modules()):
        if isinstance(layer, gq.nn.QuantLinear):
            model.set_submodule(name, LoRA(layer, rank, model.device))


def dequantized(model: PreTrainedModel) -> PreTrainedModel:
    """The same values and adapters, in torch's own layers."""
    twin = copy.deepcopy(model)
    for adapter in [each for each in twin.modules() if isinstance(each, LoRA)]:
        plain = torch.nn.Linear(adapter.base.in_features, adapter.base.out_features, bias=False, device="meta")
        plain.weight = torch.nn.Parameter(adapter.base.weight.dequantize().to(model.device, model.dtype), False)
        plain.bias, adapter.base = adapter.base.bias, plain
    return twin


def gradients(model: PreTrainedModel, tokens: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The loss, and the adapters' gradients in one vector."""
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss.item(), torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def step(model: PreTrainedModel, tokens: torch.Tensor) -> tuple[float, float, float]:
    """The loss before and after, and the gradients' relative distance from the dequantized model's."""
    _, wanted = gradients(dequantized(model), tokens)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)
    before, found = gradients(model, tokens)
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        after = model(tokens, labels=tokens).loss.item()
    return before, after, ((found - wanted).norm() / wanted.norm()).item()


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description="Take one QLoRA step, and check its gradients.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16" if on_gpu else "float32")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids.to(options.device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype)).to(options.device)
    add_adapters(model, options.rank)
    gq.nn.warmup(model, rows=[tokens.numel()], backward=True)
    before, after, distance = step(model, tokens)
    print(f"loss: {before:.3f} before the step, {after:.3f} after")
    print(f"gradients: relative distance {distance:.1e} from the dequantized model's")
    if not distance <= TOLERANCES[options.dtype]:
        sys.exit(f"that is above the tolerance of {TOLERANCES[options.dtype]} for {options.dtype}")


if __name__ == "__main__":
    main()
