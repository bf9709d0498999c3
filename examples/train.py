"""Trains a small transformer on the bytes of real text, in bf16 and in each scheme, from the same start.

The text is Python's own reference manual and standard library, unless --text names a file. Master weights are float32,
and the blocks' projections are quantized. It prints a table, and writes the curves into a folder.

python examples/train.py --output curves
"""

import argparse
import importlib.util
import json
import math
import statistics
import sysconfig
import time
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import garrison_dsl as gq

BASELINE, SCHEMES = "bf16", ["fp8_row", "fp8_block", "mxfp8", "nvfp4"]
HEAD, HELD_OUT_BATCHES = 64, 16


@dataclass(frozen=True)
class Setup:
    layers: int
    width: int
    context: int
    batch: int
    steps: int
    rate: float


ON_A_CPU = Setup(layers=2, width=128, context=64, batch=8, steps=400, rate=2e-3)
ON_A_GPU = Setup(layers=4, width=2048, context=256, batch=32, steps=400, rate=3e-4)


@dataclass
class Run:
    scheme: str
    losses: list[float] = field(default_factory=list)
    held_out_loss: float = math.nan
    step_ms: float = math.nan
    saved_mb: float = math.nan  # for the backward pass, without the parameters
    peak_mb: float | None = None  # torch counts it only on a GPU


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.gate_up, self.down = nn.Linear(width, 6 * width, False), nn.Linear(3 * width, width, False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(normed(x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotated(q, angles), rotated(k, angles), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(normed(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, setup.width), nn.Linear(setup.width, 256, False)
        self.blocks = nn.ModuleList(Block(setup.width) for _ in range(setup.layers))
        self.angles = nn.Buffer(torch.arange(setup.context)[:, None] * torch.logspace(0, -4, HEAD // 2))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats for each byte."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.embedding(windows[:, :-1])
            for block in self.blocks:
                x = block(x, self.angles)
            return F.cross_entropy(self.head(normed(x)).flatten(0, 1).float(), windows[:, 1:].flatten())


def normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def pythons_own_text() -> bytes:
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "encodings", "pydoc_data", "__pycache__"}
    folders = [each for each in library.iterdir() if each.is_dir() and each.name not in skipped]
    files = sorted([*library.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))])
    return "\n".join(topics.values()).encode() + b"".join(file.read_bytes() for file in files)


def batches_of(text: bytes, setup: Setup) -> tuple[Tensor, Tensor]:
    """The batches to train on, and those that are held out. Windows repeat only if the text runs out."""
    length, held_out, needed = setup.context + 1, HELD_OUT_BATCHES * setup.batch, setup.steps * setup.batch
    if len(text) // length <= held_out:
        raise SystemExit(f"the text has {len(text)} bytes, and this setup needs more than {(held_out + 1) * length}")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length, length)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    training = windows[held_out:][torch.arange(needed) % (len(windows) - held_out)]
    return training.view(-1, setup.batch, length), windows[:held_out].view(-1, setup.batch, length)


def saved_megabytes(model: Model, windows: Tensor) -> float:
    sizes, parameters = {}, {each.data_ptr() for each in model.parameters()}

    def count(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(windows)
    return sum(size for address, size in sizes.items() if address not in parameters) / 1e6


def train(scheme: str, setup: Setup, batches: Tensor, held_out: Tensor, compiles: bool = False, seed: int = 0) -> Run:
    device, run, times = batches.device, Run(scheme), []
    torch.manual_seed(seed)
    with device:
        model = Model(setup)
    if scheme != BASELINE:
        gq.training.convert_(model.blocks, scheme)
        gq.training.warmup(model, dtype=torch.bfloat16)
    run.saved_mb = saved_megabytes(model, batches[0].long())
    if compiles:
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(fullgraph=True)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    optimizer = torch.optim.AdamW(model.parameters(), setup.rate, betas=(0.9, 0.95), fused=True)
    for step in trange(setup.steps, desc=scheme, leave=False, disable=None):
        start, progress = time.perf_counter(), (step + 1) / setup.steps
        optimizer.param_groups[0]["lr"] = setup.rate * min(10 * progress, 1.01 - progress)
        loss = model(batches[step].long())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())  # which waits for the device
        times.append(time.perf_counter() - start)
    run.step_ms = 1e3 * statistics.median(times)
    run.peak_mb = torch.cuda.max_memory_allocated(device) / 1e6 if device.type == "cuda" else None
    run.held_out_loss = statistics.mean(model(windows.long()).item() for windows in held_out)
    return run


def row_of(run: Run, first: Run) -> str:
    peak, excess = f"{run.peak_mb:.0f}" if run.peak_mb else "-", run.held_out_loss / first.held_out_loss - 1
    loss = f"{run.held_out_loss:.4f} | {excess:+.2%}"
    return f"| {run.scheme} | {loss} | {run.step_ms:.1f} | {run.saved_mb:.1f} | {peak} |"


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, window = Figure((9, 3.2), layout="constrained"), max(len(runs[0].losses) // 20, 1)
    curves = [torch.tensor(run.losses).unfold(0, window, 1).mean(1) for run in runs]
    left, right = figure.subplots(1, 2)
    for run, curve in zip(runs, curves):
        steps = range(window, window + len(curve))
        left.plot(steps, curve, label=run.scheme, linewidth=1)
        right.plot(steps, 100 * (curve / curves[0] - 1), linewidth=1)
    left.set(xlabel="step", ylabel=f"loss, mean of {window} steps")
    right.set(xlabel="step", ylabel=f"% above {runs[0].scheme}")
    left.legend()
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> list[Run]:
    parser = argparse.ArgumentParser(description="Train a small transformer in bf16 and in each scheme.")
    parser.add_argument("--schemes", nargs="*", default=SCHEMES, help="names, or paths of .gq files")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--output", type=Path, help="a folder for runs.json and, with matplotlib, losses.png")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="run the blocks under torch.compile")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    for each in fields(Setup):
        defaults = f"{getattr(ON_A_CPU, each.name)} on a CPU, {getattr(ON_A_GPU, each.name)} on a GPU"
        parser.add_argument(f"--{each.name}", type=each.type, help=defaults)
    options = parser.parse_args(arguments)
    given = {each.name: value for each in fields(Setup) if (value := getattr(options, each.name)) is not None}
    setup = replace(ON_A_GPU if options.device.type == "cuda" else ON_A_CPU, **given)
    if min(asdict(setup).values()) <= 0 or setup.width % HEAD:
        parser.error(f"every size must be positive, and the width a multiple of {HEAD}")
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    for scheme in options.schemes:  # a faulty one is refused before anything trains
        gq.training.convert_(nn.Linear(1, 1), scheme)

    text, runs = options.text.read_bytes() if options.text else pythons_own_text(), []
    batches, held_out = (each.to(options.device) for each in batches_of(text, setup))
    print(f"{setup} on {options.device}, with {len(text) / 1e6:.1f} MB of text\n")
    print("| Scheme | Held-out loss | Over bf16 | Step (ms) | Saved for backward (MB) | Peak (MB) |")
    print("| --- | --: | --: | --: | --: | --: |")
    for scheme in (BASELINE, *options.schemes):
        runs.append(train(scheme, setup, batches, held_out, options.compile, options.seed))
        print(row_of(runs[-1], runs[0]), flush=True)
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "runs.json").write_text(json.dumps({**asdict(setup), "runs": list(map(asdict, runs))}))
        if importlib.util.find_spec("matplotlib"):
            plot(runs, options.output / "losses.png")
    return runs


if __name__ == "__main__":
    try:
        main()
    except gq.Error as problem:
        raise SystemExit(str(problem)) from None
