"""Measures the peak host memory of `jaxvae evaluate` and `jaxvae finetune` on folders of 100 and 1,000 files.

    python benchmarks/folder_memory.py

A fifth of the files are videos, and the rest pictures. Each command runs in a process of its own, with the demo model,
no LPIPS and no compilation cache. `finetune` draws as many clips as there are files. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from jaxvae.video import write_video


def peak_mib(*arguments: object) -> float:
    command = [sys.executable, "-m", "jaxvae", "--no-compile-cache", *map(str, arguments), "--model=demo"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, nargs="+", default=[100, 1000])
    random = np.random.default_rng(0)
    for count in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as folder:
            (data := Path(folder, "data")).mkdir()
            for index in range(count):
                frames, suffix = (1, "jpg") if index % 5 else (2, "mp4")
                blocks = random.integers(256, size=(frames, 30, 40, 3), dtype=np.uint8)
                write_video(data / f"{index}.{suffix}", blocks.repeat(8, 1).repeat(8, 2))
            evaluating = peak_mib("evaluate", data, "--size=64x64", "--no-lpips", f"--report={folder}/report.html")
            options = ["--size=16x16", "--frames=1", "--batch=10", f"--steps={count // 10}", "--lpips-weight=0"]
            training = peak_mib("finetune", data, Path(folder, "run"), *options)
            print(f"{count} files: evaluate {evaluating:.0f} MiB, finetune {training:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
