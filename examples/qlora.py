"""One QLoRA step with PEFT, with its gradients checked against the dequantized model's. Needs the extra `peft`.

python examples/qlora.py --rank 8
"""

import argparse
import copy
import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import garrison_dsl as gq
from garrison_dsl.hf import GarrisonConfig

TEXT = "Garrison is a compiler that turns a short description of a number format into a fast matrix multiplication."
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}  # the two models round differently in every layer


def with_adapters(model: PreTrainedModel, rank: int) -> PeftModel:
    model.gradient_checkpointing_enable()
    return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def dequantized(model: PeftModel) -> PeftModel:
    """The same values and adapters, in torch's own layers."""
    twin = copy.deepcopy(model)
    twin.get_base_model().dequantize()
    return twin


def gradients(model: PeftModel, tokens: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The loss, and the adapters' gradients in one vector."""
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item(), torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def step(model: PeftModel, tokens: torch.Tensor) -> tuple[float, float, float]:
    """The loss before and after, and the gradients' relative distance from the dequantized model's."""
    _, wanted = gradients(dequantized(model), tokens)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)
    before, found = gradients(model, tokens)
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        after = model(tokens, labels=tokens, use_cache=False).loss.item()
    return before, after, ((found - wanted).norm() / wanted.norm()).item()


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description="Take one QLoRA step, and check its gradients.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nf4")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16" if on_gpu else "float32")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids.to(options.device)
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype=getattr(torch, options.dtype),
        device_map=options.device,
        quantization_config=GarrisonConfig(options.format),
    )
    model = with_adapters(model, options.rank)
    gq.nn.warmup(model, rows=[tokens.numel()], backward=True)
    before, after, distance = step(model, tokens)
    print(f"loss: {before:.3f} before the step, {after:.3f} after")
    print(f"gradients: relative distance {distance:.1e} from the dequantized model's")
    if not distance <= TOLERANCES[options.dtype]:
        sys.exit(f"that is above the tolerance of {TOLERANCES[options.dtype]} for {options.dtype}")


if __name__ == "__main__":
    main()
