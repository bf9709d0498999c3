"""Building many programs at once.

TileLang lowers one program at a time in a process, and takes seconds to import. So a few forks of this process generate
the sources, while its threads run the compilers on those that are done.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from tqdm import tqdm  # pyrefly: ignore[untyped-import]

from garrison_dsl.backends import backend_of
from garrison_dsl.backends.base import TILELANG_LOCK
from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import Program

_CORES_PER_FORK = 3  # generating takes a fraction of the time that compiling does
_LEAST_SHARE = 2  # of programs, for which a fork is worth its start
_PATIENCE_SECONDS = 30  # for one program. A fork may wait for a lock that another thread held when it was made


def worker_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def build_all(programs: Iterable[Program], target: Target) -> None:
    """Fills the cache."""
    backend = backend_of(target)
    missing = [program for program in dict.fromkeys(programs) if not backend.is_built(program, target)]
    if not missing:
        return
    compilers = ThreadPoolExecutor(worker_count())
    with tqdm(desc="compiling", total=len(missing), leave=False, unit="kernel", disable=None) as progress:
        try:
            builds = []
            for program in _generated(missing, lambda program: backend.source(program, target)):
                builds.append(compilers.submit(backend.build, program, target))
                builds[-1].add_done_callback(lambda _: progress.update())
            for build in builds:
                build.result()
        finally:
            compilers.shutdown(cancel_futures=True)


def _generated(programs: Sequence[Program], generate: Callable[[Program], object]) -> Iterator[Program]:
    """Each program, once its source is in the cache. What a fork fails at is done here, where an error can be shown."""
    generate(programs[0])  # so that the forks inherit TileLang, with all that it loads on first use
    waiting = dict(enumerate(programs[1:]))
    forks = min(-(-worker_count() // _CORES_PER_FORK), len(waiting) // _LEAST_SHARE) if sys.platform == "linux" else 0
    children, (reading, writing) = [], os.pipe()
    try:
        with open(reading, "rb") as reports:
            with open(writing, "wb", buffering=0), suppress(OSError):
                for first in range(forks if forks > 1 else 0):
                    with TILELANG_LOCK, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                        child = os.fork()
                    if not child:
                        _serve(list(waiting.items())[first::forks], generate, writing)
                    children.append(child)
            yield programs[0]
            while children and waiting and (line := reports.readline()):
                yield waiting.pop(int(line))
    finally:
        for child in children:
            with suppress(ProcessLookupError, ChildProcessError):
                os.waitpid(child, 0)
    for program in waiting.values():
        generate(program)
        yield program


def _serve(share: list[tuple[int, Program]], generate: Callable[[Program], object], reports: int) -> NoReturn:
    try:
        gc.disable()  # freeing one of the parent's CUDA objects would call a driver that a fork cannot use
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for number, program in share:
            signal.alarm(_PATIENCE_SECONDS)
            generate(program)
            os.write(reports, b"%d\n" % number)
    finally:
        os._exit(0)
