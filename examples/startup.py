"""How long a stack of Llama-3-8B's linear layers takes to be ready, whether it stalls later, and what memory it holds.

It runs in two new processes: the first has an empty kernel cache, and the second has the cache that the first filled.

python examples/startup.py
"""

import argparse
import gc
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import garrison_dsl as gq

WIDTH, KEYS, HIDDEN, WORDS = 4096, 1024, 14336, 128256
BLOCK = [
    (WIDTH, WIDTH),
    (WIDTH, KEYS),
    (WIDTH, KEYS),
    (WIDTH, WIDTH),
    (WIDTH, HIDDEN),
    (WIDTH, HIDDEN),
    (HIDDEN, WIDTH),
]
LENGTHS = [*range(2, 18), *random.Random(0).sample(range(18, 1200), 24), 2000, 3000, 5000]


def seconds(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def host_tensor_bytes() -> int:
    return sum(each.nbytes for each in gc.get_objects() if type(each) is Tensor and each.is_cpu)


def digest(tensors: list[Tensor]) -> str:
    return hashlib.sha256(b"".join(each.cpu().view(torch.uint8).numpy().tobytes() for each in tensors)).hexdigest()[:12]


@torch.no_grad()
def measure(format: str, blocks: int) -> dict[str, str]:
    torch.manual_seed(0)
    options = {"device": "cuda", "dtype": torch.bfloat16}
    model = nn.ModuleList(nn.Linear(*sizes, bias=False, **options) for sizes in [*BLOCK * blocks, (WIDTH, WORDS)])
    inputs = {width: torch.randn(max(LENGTHS), width, **options) for width in (WIDTH, HIDDEN)}
    resident, on_host, outputs = resident_bytes(), host_tensor_bytes(), []

    def forward(rows: int) -> None:
        for layer in model:
            layer(inputs[layer.in_features][:rows])

    quantizing = seconds(lambda: gq.nn.quantize_(model, format))
    first = seconds(lambda: forward(1))
    weights = sum(layer.weight.nbytes for layer in model)
    on_device = torch.cuda.memory_allocated() - sum(each.nbytes for each in inputs.values())
    resident, on_host = resident_bytes() - resident, host_tensor_bytes() - on_host
    pauses: list[float] = []
    gc.callbacks.append(lambda phase, info: pauses.append(time.perf_counter()))
    delays = {rows: seconds(lambda m=rows: forward(m)) - seconds(lambda m=rows: forward(m)) for rows in LENGTHS}
    gc.callbacks.pop()
    pause = max((end - start for start, end in zip(pauses[::2], pauses[1::2])), default=0)
    for rows in (1, 17, 300):
        outputs += [layer(inputs[layer.in_features][:rows]) for layer in model[: len(BLOCK)]]
    worst, block, state = max(delays, key=delays.__getitem__), model[: len(BLOCK)], {}
    block.state_dict()  # torch loads its own kernels on first use
    saving = seconds(lambda: state.update(block.state_dict()))
    return {
        "Ready (s)": f"{quantizing + first:.2f}",
        "  of which `quantize_`": f"{quantizing:.2f}",
        "Median delay of a pass at a new length (ms)": f"{sorted(delays.values())[len(delays) // 2] * 1e3:.1f}",
        "Longest delay (ms)": f"{delays[worst] * 1e3:.1f} at {worst} rows",
        "Longest pause of Python's garbage collector in those passes (ms)": f"{pause * 1e3:.1f}",
        "Weights as stored (GB)": f"{weights / 1e9:.3f}",
        "On the device (GB)": f"{on_device / 1e9:.3f}",
        "Tensors on the host (GB)": f"{on_host / 1e9:.3f}",
        "Growth of the process, with its libraries (GB)": f"{resident / 1e9:.3f}",
        "`state_dict` of one block (s)": f"{saving:.3f}",
        "`load_state_dict` of one block (s)": f"{seconds(lambda: block.load_state_dict(state)):.3f}",
        "Digest of the outputs": digest(outputs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the start of a Llama-3-8B-shaped stack, cold and warm.")
    parser.add_argument("--format", default="int4_group")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--once", action="store_true", help="measure in this process, with the present cache")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this takes a CUDA GPU with 24 GB of memory")
    if options.once:
        print(json.dumps(measure(options.format, options.layers)))
        return
    command, runs = [sys.executable, __file__, *sys.argv[1:], "--once"], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in ("cold", "warm"):
            printed = subprocess.check_output(command, env=os.environ | {"GARRISON_CACHE_DIR": cache}, text=True)
            runs.append(json.loads(printed.splitlines()[-1]))
    cold, warm = runs
    print(f"| {options.format} on {torch.cuda.get_device_name()} | Cold | Warm |\n| --- | --: | --: |")
    print("\n".join(f"| {name} | {cold[name]} | {warm[name]} |" for name in cold))
    if cold["Digest of the outputs"] != warm["Digest of the outputs"]:
        raise SystemExit("the two processes gave different bits")


if __name__ == "__main__":
    main()
