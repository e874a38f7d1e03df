"""Shows how the memory and time of `jaxvae roundtrip` follow a clip's length.

    python benchmarks/roundtrip_length.py [--model demo] [--size 241x192x256] [options of jaxvae roundtrip]

Runs the command, in a process of its own each time, on a clip and on one ten times as long. A third clip, just long
enough to need every compiled program, measures the fixed cost of starting, loading and tracing. JAX's persistent cache
is filled first, so that the compiler's own memory and time hide nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from jaxvae.video import Clip, video_writer

SHORTEST = 9


def make_clip(path: Path, frames: int, height: int, width: int) -> None:
    y, x = np.mgrid[:height, :width]
    with video_writer(path, Clip(height, width)) as write:
        for t in range(frames):
            waves = [np.sin(x / 9 + t / 5), np.cos(y / 7 + t / 7), np.sin((x + 2 * y) / 17 - t / 3)]
            write(0.8 * np.stack(waves, axis=-1)[None])


def measure(folder: Path, size: tuple[int, int, int], options: list[str]) -> dict[str, Any]:
    source, target = folder / "in.mp4", folder / "out.mp4"
    make_clip(source, *size)
    command = [sys.executable, "-m", "jaxvae", "roundtrip", str(source), str(target), "--json", *options]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | cache) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return json.loads(output) | {
        "wall": time.perf_counter() - start,
        "cpu": usage.ru_utime + usage.ru_stime,
        "peak_host_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--size", default="241x192x256", help="FRAMESxHEIGHTxWIDTH of the shorter clip")
    arguments, options = parser.parse_known_args()
    frames, height, width = map(int, arguments.size.split("x"))
    with tempfile.TemporaryDirectory() as folder:
        _, *runs = [
            measure(Path(folder), (length, height, width), ["--model", arguments.model, *options])
            for length in (SHORTEST, SHORTEST, frames, 10 * frames)
        ]
    fixed, short, long = runs

    print(f"{short['family']} in {short['dtype']} on {short['device']}, height {height}, width {width}\n")
    print("| frames | peak host memory | peak device memory | programs | wall time | CPU time |")
    print("|---|---|---|---|---|---|")
    for run in runs:
        device = "in host" if run["peak_device_bytes"] is None else f"{run['peak_device_bytes'] / 2**20:.0f} MiB"
        print(
            f"| {run['frames']} | {run['peak_host_bytes'] / 2**20:.0f} MiB | {device} | {run['compilations']} "
            f"| {run['wall']:.1f} s | {run['cpu']:.1f} s |"
        )
    growth = {key: (long[key] - fixed[key]) / (short[key] - fixed[key]) for key in ("frames", "wall", "cpu")}
    print(f"\nTen times the length takes {long['peak_host_bytes'] / short['peak_host_bytes']:.2f} times the memory.")
    print(
        f"Beyond the first {SHORTEST} frames, {growth['frames']:.1f} times the frames take {growth['wall']:.1f} times "
        f"the wall time and {growth['cpu']:.1f} times the CPU time."
    )


if __name__ == "__main__":
    main()
