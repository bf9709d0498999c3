"""Runs a few dozen small kernels, which take every path of a target, and compares each with the reference."""

from __future__ import annotations

import argparse
import warnings

from garrison_dsl.cli import options
from garrison_dsl.errors import Error, error
from garrison_dsl.hardware.targets import TARGETS, target_named
from garrison_dsl.selftest.cases import FEATURES, PAIRS, SIZES
from garrison_dsl.selftest.table import markdown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help=f"one of {', '.join(TARGETS)} (default: the GPU present, else cpu)")
    parser.add_argument("--emulate", action="store_true", help="run the target's source on the CPU")
    parser.add_argument("--only", metavar="TEXT", default="", help="run the kernels whose names contain this")
    parser.add_argument("--markdown", action="store_true", help="run nothing; print what each target would use")


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        print(markdown())
        return 0
    target = None if arguments.target is None else target_named(arguments.target)
    if arguments.emulate and (target is None or target.backend == "cpu"):
        raise error("--emulate needs a GPU target", "add one, such as --target sm120")
    cases = [case for case in (*PAIRS, *FEATURES) if arguments.only.lower() in case.name.lower()]
    if not cases:
        raise error(f"no kernel's name contains '{arguments.only}'", "try a word such as FP8, or leave out --only")

    import torch

    from garrison_dsl.backends.parallel import build_all
    from garrison_dsl.cli.execution import compare_on_exact_inputs, device_for, run_and_compare
    from garrison_dsl.runtime import plans
    from garrison_dsl.runtime.machine import machine_for
    from garrison_dsl.tensors import random_inputs

    device = torch.device("cpu") if arguments.emulate else device_for(target)
    failures = 0
    print(f"on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {torch.__version__}")
    if not arguments.emulate:
        own = machine_for(device).target
        lowered = [
            plans.emitted(options.request_for(case.kernel, own, options.sizes_for(case.kernel, SIZES), case.in_place))
            for case in cases
        ]
        build_all((program for plan in lowered for program in plan.all_programs), own)
    emulated = target if arguments.emulate else None
    for case in cases:
        kernel = case.kernel
        sizes = options.sizes_for(kernel, SIZES)
        weights = frozenset() if case.in_place else options.weights_of(kernel, sizes)
        try:
            with warnings.catch_warnings(action="ignore"):
                inputs = random_inputs(kernel, sizes, 0, device)
                _, plan, comparison = run_and_compare(kernel, inputs, weights, emulated)
            comparison = comparison.joined(compare_on_exact_inputs(kernel, sizes, 0, device, weights, emulated))
            passed = comparison.ok
            how = plan.tensor_cores.instruction.opcode() if plan.tensor_cores else plan.path
            report = f"relative error {comparison.relative_error:.1e}  {how}" if passed else str(comparison)
        except Error as problem:
            passed, report = False, str(problem)
        failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {case.name:28} {report}", flush=True)
    print(f"{len(cases) - failures} passed, {failures} failed" + (" (emulated)" if arguments.emulate else ""))
    return int(failures > 0)
