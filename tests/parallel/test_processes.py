"""Two real processes on loopback, with two devices each. The jobs and their checks are in worker.py."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests import reference

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600


@contextlib.contextmanager
def two_processes(jobs, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            log = stack.enter_context((folder / f"log{index}").open("w"))
            command = [sys.executable, "-m", "tests.parallel.worker", ",".join(jobs), str(port), str(index), folder]
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the processes hang"
        time.sleep(0.1)


def run(jobs, folder):
    """Both processes' logs, once both have ended or one has failed."""
    with two_processes(jobs, folder) as processes:
        wait_until(lambda: all(p.poll() == 0 for p in processes) or any(p.poll() for p in processes))
    return [(folder / f"log{index}").read_text() for index in range(2)]


JOBS = ["ragged", "loader", "padded", "own_model", "decode"]


def with_checkpoint(folder):
    """Writes a diffusers checkpoint, and what diffusers makes of a clip."""
    pytest.importorskip("diffusers")
    model, x = reference.tiny("wan2.1")[0], reference.random(1, 17, 16, 8, 3)
    model.save_pretrained(folder / "vae")
    z, _ = reference.torch_encode(model, x)
    np.savez(folder / "clip.npz", x=x, z=z, decoded=reference.torch_decode(model, z))
    return folder


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return run(JOBS, with_checkpoint(tmp_path_factory.mktemp("processes")))


@pytest.mark.parametrize("job", JOBS)
def test_both_processes_get_the_right_values(job, logs):
    assert all(f"{job} passed" in log for log in logs), "\n".join(logs)


@pytest.mark.slow
def test_no_process_holds_the_whole_video(tmp_path):
    logs = run(["round_trip", "stream_in_time"], with_checkpoint(tmp_path))
    assert all("stream_in_time passed" in log for log in logs), "\n".join(logs)


@pytest.mark.slow
@pytest.mark.parametrize(("job", "killed"), [("convolve_for_ever", 1), ("gather_for_ever", 0)])
def test_when_one_is_killed_the_other_ends_with_an_error(job, killed, tmp_path):
    with two_processes([job], tmp_path) as processes:
        wait_until(lambda: len(list(tmp_path.glob("running*"))) == 2 or any(p.poll() for p in processes))
        assert [process.poll() for process in processes] == [None, None], (tmp_path / "log0").read_text()
        processes[killed].kill()
        assert processes[1 - killed].wait(timeout=120) != 0
    assert "error" in (tmp_path / f"log{1 - killed}").read_text().lower()
