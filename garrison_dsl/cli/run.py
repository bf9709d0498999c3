"""Compile and run a kernel, and compare its output with the float64 reference. Fails outside the error bound."""

from __future__ import annotations

import argparse

from garrison_dsl.cli import options
from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import target_named
from garrison_dsl.language import load_module
from garrison_dsl.spec import choose_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a .gq file")
    options.add_common(parser)
    options.add_in_place(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--inputs",
        metavar="FILE",
        help="a .safetensors file with a tensor named after each argument, or w.q for field q of w; "
        "a float tensor given for a quantized argument is encoded (default: random inputs)",
    )
    source.add_argument("--seed", type=int, metavar="N", help="the seed of the random inputs (default: 0)")
    parser.add_argument("--output", metavar="FILE", help="write the output to this .safetensors file")
    parser.add_argument("--emulate", action="store_true", help="run a GPU target's source on the CPU, slowly")


def run(arguments: argparse.Namespace) -> int:
    dims = options.parse_dims(arguments.dims)
    target = None if arguments.target is None else target_named(arguments.target)
    if arguments.emulate and (target is None or target.backend == "cpu"):
        raise error("--emulate needs a GPU target", "add one, as in --target sm90")
    module = load_module(arguments.spec)
    kernel = choose_kernel(module, arguments.kernel)
    options.check_dims(dims, [kernel])
    # Imported last, so that a slip is reported without waiting for torch.
    from garrison_dsl.cli.execution import execute

    return 0 if execute(kernel, target, dims, arguments) else 1
