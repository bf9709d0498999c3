"""Decoding and a QLoRA step on a stack of Llama-3-8B's shape, with random weights, beside the libraries installed.

python examples/model_speed.py
"""

import argparse
import gc
import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import garrison_dsl as gq
from garrison_dsl.bench import humming as peer

BATCHES, RANK = (1, 16), 16
MakeLinear = Callable[[Tensor], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    key_heads: int = 8
    words: int = 128256
    context: int = 512  # the keys that a decoded token attends to
    tokens: int = 512  # in a training step


def plain(weight: Tensor) -> nn.Module:
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def garrison(format: str, weight: Tensor) -> nn.Module:
    return gq.nn.QuantLinear.from_float(plain(weight), format)


def humming(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """With its default tilings, and dependent launch."""
    layer = peer.transformed("int4_group", "bfloat16", weight)
    return peer.dense(layer, peer.default_tilings(layer, "dense", BATCHES))


def bitsandbytes(weight: Tensor) -> nn.Module:
    library = importlib.import_module("bitsandbytes.nn")
    options = {"compress_statistics": False, "quant_type": "nf4"}
    layer = library.Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, device="meta", **options)
    layer.weight = library.Params4bit(weight, requires_grad=False, module=layer, **options)
    return layer.to(weight.device)


CONTENDERS: dict[str, MakeLinear] = {
    "bf16": plain,
    "Garrison int4": partial(garrison, "std.scaled.int4_group"),
    "Humming int4": humming,
    "Garrison NF4": partial(garrison, "std.bnb.bnb4"),
    "bitsandbytes NF4": bitsandbytes,
}


class Projection(nn.Module):
    """A frozen layer, checked against the weights that it was made from. Training adds an update of low rank."""

    def __init__(self, make: MakeLinear, depth: int, columns: int, device: torch.device) -> None:
        super().__init__()
        random = partial(torch.randn, device=device, dtype=torch.bfloat16)
        weight, x = random(columns, depth) / depth**0.5, random(1, depth)
        self.base, expected = make(weight), F.linear(x, weight).float()
        if not (self.base(x) - expected).norm() < 0.2 * expected.norm():
            raise SystemExit(f"{type(self.base).__name__} gives wrong values")
        self.down, self.up = nn.Parameter(random(RANK, depth) / depth**0.5), nn.Parameter(random(columns, RANK) * 0)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.base(x), F.linear(x, self.down), self.up.T) if self.training else self.base(x)


def add_norm(x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, F.rms_norm(x, [x.shape[1]])


def rotated(qkv: Tensor, angles: Tensor, heads: int, key_heads: int) -> tuple[Tensor, Tensor]:
    turned, v = qkv.split(heads + key_heads, 1)
    q, k = torch.addcmul(turned * angles[0], turned.roll(qkv.shape[-1] // 2, -1), angles[1]).split(heads, 1)
    return q.contiguous(), torch.stack([k, v])


def gated(products: Tensor) -> Tensor:
    gate, up = products.chunk(2, -1)
    return F.silu(gate) * up


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


class Block(nn.Module):
    def __init__(self, shape: Shape, make: MakeLinear, device: torch.device, has_blocks: bool) -> None:
        super().__init__()
        self.shape, self.head = shape, shape.width // shape.heads
        self.qkv = Projection(make, shape.width, shape.width + 2 * shape.key_heads * self.head, device)
        self.out = Projection(make, shape.width, shape.width, device)
        self.gate_up = Projection(make, shape.width, 2 * shape.hidden, device)
        self.down = Projection(make, shape.hidden, shape.width, device)
        self.mlp = gq.nn.QuantMLP(self.gate_up.base, self.down.base) if has_blocks else None  # pyrefly: ignore

    def forward(self, x: Tensor, update: Tensor, angles: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """With a cache of keys and values, each row of `x` is one sequence's last token. Without, they are one text.

        `update` is what the block before has left to be added. In decoding, each step between GEMMs is one kernel.
        """
        shape, fused = self.shape, compiled if cache is not None and x.is_cuda else lambda function: function
        x, normed = fused(add_norm)(x, update)
        q, kv = fused(rotated)(self.qkv(normed).view(len(x), -1, self.head), angles, shape.heads, shape.key_heads)
        if cache is None:
            q, k, v = (each.transpose(0, 1)[None] for each in (q, *kv))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
        else:
            cache[:, :, :, -1] = kv
            mixed = F.scaled_dot_product_attention(q.unflatten(1, (shape.key_heads, -1)), cache[0], cache[1])
        x, normed = fused(add_norm)(x, self.out(mixed.reshape(x.shape)))
        return x, self.down(fused(gated)(self.gate_up(normed))) if self.mlp is None else self.mlp(normed)


class Stack(nn.Module):
    """The embedding and the output layer stay in bfloat16."""

    def __init__(self, shape: Shape, make: MakeLinear, device: torch.device, has_blocks: bool) -> None:
        super().__init__()
        self.shape = shape
        self.blocks = nn.ModuleList(Block(shape, make, device, has_blocks) for _ in range(shape.layers))
        random = partial(torch.randn, device=device, dtype=torch.bfloat16)
        self.embedding, self.output = random(shape.words, shape.width), random(shape.words, shape.width).div_(64)
        half = shape.width // shape.heads // 2
        angles = torch.outer(torch.arange(max(shape.context, shape.tokens)), 5e5 ** (torch.arange(half) / -half))
        turns = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)])
        self.angles = turns[:, :, None].to(device, torch.bfloat16)

    def forward(self, tokens: Tensor, caches: Tensor | None = None) -> Tensor:
        x = self.embedding[tokens]
        angles = self.angles[:, : len(tokens)] if caches is None else self.angles[:, self.shape.context - 1]
        update = torch.zeros_like(x)
        for number, block in enumerate(self.blocks):
            x, update = block(x, update, angles, None if caches is None else caches[number])
        return F.linear(add_norm(x, update)[1], self.output)


def milliseconds(step: Callable[[], object], device: torch.device, graphed: bool) -> float:
    """The median of nine."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    step()
    if graphed and device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    times = []
    for _ in range(10):
        wait()
        start = time.perf_counter()
        step()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000


def peak_gigabytes(device: torch.device) -> str:
    """Since the last call."""
    if device.type != "cuda":
        return "-"
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / 1e9:.2f}"


@torch.no_grad()
def decoding(model: Stack, batch: int, device: torch.device) -> str:
    shape, tokens = model.shape, torch.zeros(batch, dtype=torch.long, device=device)
    peak_gigabytes(device)
    sizes = shape.layers, 2, batch, shape.key_heads, shape.context, shape.width // shape.heads
    caches = torch.randn(sizes, device=device, dtype=torch.bfloat16)
    taken = milliseconds(lambda: tokens.copy_(model.eval()(tokens, caches).argmax(-1)), device, graphed=True)
    return f"{batch * 1000 / taken:.0f} | {peak_gigabytes(device)}"


def training(model: Stack, device: torch.device) -> str:
    tokens = torch.randint(model.shape.words, (model.shape.tokens + 1,), device=device)
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True, capturable=device.type == "cuda")

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
        optimizer.step()

    peak_gigabytes(device)
    eager, memory = milliseconds(step, device, graphed=False), peak_gigabytes(device)
    return f"{eager:.1f} | {milliseconds(step, device, graphed=True):.1f} | {memory}"


def report(shape: Shape, names: list[str], device: torch.device) -> None:
    steps = ["\n| Weights | QLoRA step, eager (ms) | In a graph (ms) | Peak (GB) |", "| --- | --: | --: | --: |"]
    print("| Weights |" + "".join(f" Tokens/s at batch {batch} | Peak (GB) |" for batch in BATCHES))
    print("| --- |" + " --: | --: |" * len(BATCHES))
    for name in names:
        try:
            model = Stack(shape, CONTENDERS[name], device, has_blocks=name == "Garrison int4")  # it takes no adapters
        except ImportError as cause:
            print(f"| {name} | not installed: {cause} |")
            continue
        print(f"| {name} | {' | '.join(decoding(model, batch, device) for batch in BATCHES)} |", flush=True)
        if "int4" not in name:
            steps.append(f"| {name} | {training(model, device)} |")
        del model
        gc.collect()
    print("\n".join(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time decoding and a QLoRA step on a Llama-3-8B-shaped stack.")
    parser.add_argument("--only", choices=CONTENDERS, action="append", help="may be repeated")
    parser.add_argument("--layers", type=int, default=Shape.layers)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this takes a CUDA GPU with 24 GB of memory")
    report(Shape(layers=options.layers), options.only or list(CONTENDERS), torch.device("cuda", 0))


if __name__ == "__main__":
    main()
