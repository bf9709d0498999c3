"""Building many programs at once. It takes processes, because TileLang lowers one program at a time in each.

The workers are plain subprocesses: multiprocessing would import the user's script again in every one.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tqdm import tqdm  # pyrefly: ignore[untyped-import]

from garrison_dsl.backends import backend_of
from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import Program

_BUILT = b"garrison: built\n"


def worker_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def build_all(programs: Iterable[Program], target: Target) -> None:
    """Fills the cache."""
    backend = backend_of(target)
    missing = [program for program in dict.fromkeys(programs) if not backend.is_built(program, target)]
    workers = min(len(missing), worker_count())
    with tqdm(desc="compiling", total=len(missing), leave=False, unit="kernel", disable=None) as progress:

        def supervise(share: list[Program]) -> None:
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            # -P keeps the user's folder off the path, where a file of theirs could shadow a module.
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            with (
                suppress(OSError),
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
                ) as worker,
            ):
                assert worker.stdin and worker.stdout
                pickle.dump((share, target), worker.stdin)
                worker.stdin.close()
                for line in worker.stdout:
                    progress.update(line == _BUILT)

        if workers > 1:
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(supervise, [missing[first::workers] for first in range(workers)]))
    # What a worker built is only looked up. What it failed at fails again here, where the error can be shown.
    for program in missing:
        backend.build(program, target)


if __name__ == "__main__":
    _programs, _target = pickle.load(sys.stdin.buffer)
    for _program in _programs:
        backend_of(_target).build(_program, _target)
        os.write(sys.stdout.fileno(), _BUILT)
