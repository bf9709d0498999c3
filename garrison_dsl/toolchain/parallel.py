"""Building many programs at once."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed

from tqdm import tqdm  # pyrefly: ignore[untyped-import]

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.program import Program
from garrison_dsl.toolchain import build


def build_all(programs: Iterable[Program], target: Target) -> None:
    """Fills the cache. It takes processes, because TileLang lowers one program at a time in each."""
    missing = [program for program in dict.fromkeys(programs) if not build.was_lowered(program, target)]
    if not missing:
        return
    workers = min(len(missing), len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        make = build.source_of if target.backend == "metal" else build.library
        jobs = [pool.submit(make, program, target) for program in missing]
        for job in tqdm(as_completed(jobs), "compiling", len(jobs), leave=False, unit="kernel", disable=None):
            job.result()
