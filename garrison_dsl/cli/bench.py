"""Times kernels, and checks every output that it times."""

from __future__ import annotations

import argparse
import dataclasses
import json

from garrison_dsl.bench.workloads import CELLS, DEFAULT_WORKLOADS, WORKLOADS
from garrison_dsl.cli import options
from garrison_dsl.cli.gpu import choose_target
from garrison_dsl.cli.output_files import check_writable, write_whole
from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.kernels import Kernel
from garrison_dsl.ir.plan import Request
from garrison_dsl.language import load_module, loads_module
from garrison_dsl.spec import choose_kernel

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", metavar="SPEC", nargs="*", help="kernels to time (default: the standard workloads)")
    options.add_common(parser)
    parser.add_argument(
        "--workload",
        choices=WORKLOADS,
        action="append",
        help=f"time this one beside the installed peers; may be repeated (default: {', '.join(DEFAULT_WORKLOADS)})",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the results there")


def run(arguments: argparse.Namespace) -> int:
    dims, target = options.parse_dims(arguments.dims), choose_target(arguments.target)
    if arguments.json:
        check_writable(arguments.json)
    names = arguments.workload or (() if arguments.specs else DEFAULT_WORKLOADS)
    chosen = [(name, choose_kernel(loads_module(WORKLOADS[name].text), None), WORKLOADS[name]) for name in names]
    chosen += [(path, choose_kernel(load_module(path), arguments.kernel), None) for path in arguments.specs]
    options.check_dims(dims, [kernel for _, kernel, _ in chosen])

    import torch

    from garrison_dsl.bench.measure import Job, measure
    from garrison_dsl.bench.report import report

    on_gpu = target.backend == "cuda" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if target.backend != device.type:
        raise error(f"timing {target.name} takes such a GPU, and torch sees none", "leave out --target")
    results = measure([Job(name, _cells(kernel, target, dims), each) for name, kernel, each in chosen], device)
    hardware = torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}\n\n{report(results)}")
    if arguments.json:
        document = {"version": JSON_VERSION, "device": hardware, "results": list(map(dataclasses.asdict, results))}
        write_whole(arguments.json, json.dumps(document, indent=1).encode() + b"\n")
    return 0


def _cells(kernel: Kernel, target: Target, dims: dict[str, int]) -> list[Request]:
    """The standard cells, with `dims` laid over them. A CPU takes only those of the smallest shape and few rows."""
    cells = CELLS if target.backend == "cuda" else CELLS[:4]
    sizes = [options.sizes_for(kernel, {**cell, **dims}) for cell in cells]
    return [options.request_for(kernel, target, each) for index, each in enumerate(sizes) if each not in sizes[:index]]
