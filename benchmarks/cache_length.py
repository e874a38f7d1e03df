"""Shows how the memory of `jaxvae cache` follows the length of a clip.

    python benchmarks/cache_length.py [--model demo] [--size 241x192x256] [options of jaxvae cache]

Runs the command, in a process of its own each time, on a folder with one H.264 clip and on a folder with one ten times
as long. A first run fills JAX's persistent cache, so that the compiler's own memory hides nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from roundtrip_length import make_clip


def peak_bytes(folder: Path, size: tuple[int, int, int], options: list[str]) -> int:
    """Caches one new clip of a size, and returns the peak resident memory of the process that did it."""
    videos = Path(tempfile.mkdtemp(dir=folder))
    make_clip(videos / "clip.mp4", *size)
    command = [sys.executable, "-m", "jaxvae", "cache", str(videos), f"{videos}.out", "--json", *options]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | cache) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["written"] != 1:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--size", default="241x192x256", help="FRAMESxHEIGHTxWIDTH of the shorter clip")
    arguments, options = parser.parse_known_args()
    frames, height, width = map(int, arguments.size.split("x"))
    options = ["--model", arguments.model, "--devices", "1", *options]
    with tempfile.TemporaryDirectory() as folder:
        _, short, long = (peak_bytes(Path(folder), (n, height, width), options) for n in (frames, frames, 10 * frames))

    print("| frames | 8-bit pixels | peak host memory |\n|---|---|---|")
    for length, peak in [(frames, short), (10 * frames, long)]:
        print(f"| {length} | {3 * length * height * width / 2**20:.0f} MiB | {peak / 2**20:.0f} MiB |")
    print(f"\nTen times the length takes {long / short:.2f} times the memory.")


if __name__ == "__main__":
    main()
