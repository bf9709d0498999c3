"""What shows only in a process of its own: imports, pipes and signals."""

import os
import signal
import subprocess
import sys

import pytest
from support.command import LINEAR, ROOT

COMMAND = [sys.executable, "-m", "garrison_dsl"]


def test_commands_that_compute_nothing_import_neither_torch_nor_tilelang():
    script = """
import sys
from garrison_dsl.cli import main
spec = [sys.argv[1], "--target", "sm90"]
for words in (["check", *spec], ["explain", *spec], ["explain", spec[0]], ["lower", *spec, "--after", "emit"],
              ["lower", *spec], ["formats"], ["formats", "mxfp4"], ["formats", "--markdown"]):
    assert main(words) == 0
print("imported:", sorted({"torch", "tilelang", "tvm_ffi"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script, LINEAR], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("imported: []\n"), done.stderr


@pytest.mark.parametrize("words", [["check", LINEAR], ["lower", LINEAR, "--target", "sm90"]])
def test_a_closed_pipe_is_quiet(words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *words], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_the_output_is_a_diagnostic():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "check", LINEAR], cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["error", "fix"]


def test_ctrl_c_leaves_no_traceback(tmp_path):
    spec = tmp_path / "never written.gq"
    os.mkfifo(spec)
    process = subprocess.Popen(
        [*COMMAND, "check", spec],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    with spec.open("w"):  # returns once the command has opened the other end
        process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (1, "error: interrupted\n")


@pytest.mark.parametrize("module", ["garrison_dsl.errors", "lark", "torch"])
@pytest.mark.parametrize("raised", ["KeyboardInterrupt()", "ImportError('the library could not start')"])
def test_ctrl_c_while_the_command_loads(module, raised):
    script = f"""
import runpy, signal, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise {raised} from None
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
runpy.run_module("garrison_dsl", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, "run", LINEAR], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: interrupted\n")


@pytest.mark.parametrize("command", ["check", "run", "lower", "explain", "bench", "formats"])
def test_help(command):
    done = subprocess.run([*COMMAND, command, "--help"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(f"usage: garrison {command}")
