"""Times `jaxvae cache`, `encode` and `decode` on H.264, beside the model and the video codec alone.

    python benchmarks/commands.py                      # Wan 2.1 with random weights, for an accelerator
    python benchmarks/commands.py --model demo --only memory --clip 5x32x48

It makes its own clips: a photograph that moves, with grain. Each command runs in a process of its own, once to fill
the compilation cache and once to be timed. `cache` is timed from the listing of its output to its last file, in a
process that has already compiled for the size.
"""

import argparse
import contextlib
import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import av
import jax
import numpy as np
from flax import nnx
from humanize import naturalsize

import jaxvae
import jaxvae.cli
from jaxvae.video import VideoReader, video_writer, write_latents

CONFIG = Path(__file__).parents[1] / "tests" / "data" / "configs" / "wan2.1.json"
RATE = 16
PARTS = ("cache", "coding", "memory")

Size = tuple[int, int, int]


def make_model(folder: Path) -> None:
    random = np.random.default_rng(0)

    def fill(path: Any, weight: Any) -> np.ndarray:
        if weight.ndim == 1:
            return np.full(weight.shape, "bias" not in jax.tree_util.keystr(path), np.float32)
        gain = 0.1 if weight.shape[-1] == 3 else 1  # Loud noise would be far harder to compress than any video.
        return random.standard_normal(weight.shape, np.float32) * (gain / math.sqrt(math.prod(weight.shape[:-1])))

    abstract = nnx.eval_shape(lambda: jaxvae.models.build(json.loads(CONFIG.read_text()), rngs=nnx.Rngs(0)))
    jaxvae.save(jax.tree.map_with_path(fill, abstract), folder)


def make_clip(path: Path, size: Size) -> None:
    frames, height, width = size
    with resources.as_file(resources.files("jaxvae") / "data" / "demo.jpg") as photograph:
        (picture,) = VideoReader(photograph, size=(height + frames, width + 2 * frames))
    grain = np.random.default_rng(0).integers(0, 12, (7, height, width, 1), np.uint8)
    picture = np.minimum(picture, 243)
    with av.open(str(path), "w") as container:
        options = {"crf": "20", "preset": "veryfast"}
        stream: Any = container.add_stream("libx264", rate=RATE, options=options, height=height, width=width)
        stream.codec_context.thread_type = "AUTO"
        for t in range(frames):
            pixels = picture[t : t + height, 2 * t : 2 * t + width] + grain[t % len(grain)]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def copies(clip: Path, folder: Path, count: int) -> Path:
    folder.mkdir()
    for index in range(count):
        shutil.copy(clip, folder / f"{index}.mp4")
        (folder / f"{index}.txt").write_text(f"clip number {index}")
    return folder


def describe(path: Path, size: Size) -> str:
    return f"{'x'.join(map(str, size))} at {path.stat().st_size * 8 * RATE / size[0] / 1e6:.1f} Mbit/s"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Command:
    """A command that has been started in a process of its own."""

    def __init__(self, *arguments: object, program: tuple[str, ...] = ("-m", "jaxvae")) -> None:
        self.began, command = time.perf_counter(), [sys.executable, *program, *map(str, arguments), "--json"]
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def result(self) -> dict[str, Any]:
        self.process.stdin.close()
        output = self.process.stdout.read()
        _, status, usage = os.wait4(self.process.pid, 0)
        if status:
            sys.exit(f"{' '.join(self.process.args)} failed")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.loads(output) | {"wall": time.perf_counter() - self.began, "peak": naturalsize(peak, binary=True)}


def cache_in_this_process(folder: Path, model: str, size: Size) -> None:
    """Compiles, says so, and waits for its input to close. Then it times the model alone, and the command."""

    def cache(name: str) -> dict[str, Any]:
        options = ["--model", model, "--size", f"{size[1]}x{size[2]}", "--frames", str(size[0]), "--devices", "1"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert jaxvae.cli.main(["cache", str(folder / name), str(folder / f"{name}.out"), *options, "--json"]) == 0
        return json.loads(output.getvalue())

    vae = jaxvae.load(model, dtype=cache("one")["dtype"])
    x = jax.device_put(
        (np.stack(list(VideoReader(folder / "clip.mp4")))[None] / np.float32(127.5) - 1).astype(vae.dtype)
    )
    jax.block_until_ready(vae.encode(x))
    print("ready", flush=True)
    sys.stdin.read()
    alone = statistics.median(
        seconds(lambda: jax.block_until_ready([vae.encode(x) for _ in range(4)])) / 4 for _ in range(3)
    )
    print(json.dumps(cache("many") | {"alone": alone, "again": cache("many")["seconds"]}))


def report_cache(command: Command, folder: Path, size: Size) -> None:
    result = command.result()
    count, alone = result["written"], result["alone"] * result["written"]
    print(f"cache of {count} clips of {describe(folder / 'clip.mp4', size)}, on {result['device']}")
    print(f"  in all {result['seconds']:.1f} s, of which {result['compile_seconds']:.1f} s compiling")
    print(f"  the model alone {alone:.1f} s; ratio {(result['seconds'] - result['compile_seconds']) / alone:.2f}")
    print(f"  a second run {result['again']:.1f} s; peak memory {result['peak']}", flush=True)


def report_coding(folder: Path, model: str, size: Size) -> None:
    source, latents, target = folder / "long.mp4", folder / "long.safetensors", folder / "decoded.mp4"
    runs = {"encode": Command("encode", source, latents, "--model", model).result()}
    runs["decode"] = Command("decode", latents, target).result()
    print(f"{describe(source, size)} on {runs['encode']['device']}, with a warm compilation cache")
    for name, run in runs.items():
        parts = f"{run['wall'] - run['seconds']:.1f} s starting, {run['compile_seconds']:.1f} s compiling"
        found = f"{run['cache_hits']} of {run['compilations']} programs were in the cache"
        print(f"  {name} {run['wall']:.1f} s in all: {parts}; {found}; peak memory {run['peak']}")
    print(f"  reading the video alone {seconds(lambda: sum(1 for _ in VideoReader(source))):.1f} s")
    reader = VideoReader(target)
    frames = np.stack(list(reader))

    def write() -> None:
        with video_writer(folder / "again.mp4", reader.clip) as append:
            append(frames)

    print(f"  writing decode's video alone {seconds(write):.1f} s ({describe(target, size)})", flush=True)


def report_memory(folder: Path, model: str) -> None:
    for count in (1, 100, 1000):  # The first fills the compilation cache.
        videos = copies(folder / "clip.mp4", folder / f"{count} clips", count)
        run = Command("cache", videos, folder / f"{count} latents", "--model", model, "--devices", 1).result()
        if count > 1:
            print(f"cache of {run['written']} files on {run['device']}: {run['wall']:.0f} s, peak memory {run['peak']}")


def benchmark(folder: Path, args: argparse.Namespace) -> None:
    model = args.model or str(folder / "model")
    if args.model is None:
        make_model(Path(model))
    make_clip(folder / "clip.mp4", args.clip)
    if "cache" in args.only:
        copies(folder / "clip.mp4", folder / "one", 1)
        copies(folder / "clip.mp4", folder / "many", args.count)
        size = "x".join(map(str, args.clip))
        caching = Command("--cache-in", folder, "--model", model, "--clip", size, program=(__file__,))
    if "coding" in args.only:  # Both compile at once, so the decoder gets latents of its own.
        make_clip(folder / "long.mp4", args.long)
        vae = jaxvae.load(model)
        zeros = np.zeros(vae.latent_shape((1, *args.long, 3)), np.float32)
        write_latents(folder / "zeros.safetensors", zeros, vae, model=model)
        encoding = Command("encode", folder / "long.mp4", folder / "long.safetensors", "--model", model)
        Command("decode", folder / "zeros.safetensors", folder / "zeros.mp4").result()
        encoding.result()
    if "cache" in args.only:
        caching.process.stdout.readline()
        report_cache(caching, folder, args.clip)
    del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]  # From here on a command has the device to itself, as a user's has.
    if "coding" in args.only:
        report_coding(folder, model, args.long)
    if "memory" in args.only:
        report_memory(folder, model)


def main() -> None:
    def size(text: str) -> tuple[int, ...]:
        return tuple(int(part) for part in text.split("x"))

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="by default Wan 2.1, with random weights")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS[:2])
    parser.add_argument("--clip", type=size, default=(81, 480, 832), help="FRAMESxHEIGHTxWIDTH, for cache")
    parser.add_argument("--count", type=int, default=200, help="of those clips")
    parser.add_argument("--long", type=size, default=(321, 720, 1280), help="likewise, for encode and decode")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the files")
    parser.add_argument("--cache-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cache_in:
        return cache_in_this_process(args.cache_in, args.model, args.clip)
    jax.config.update("jax_platforms", "cpu")  # This process leaves the accelerator to the commands.
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        os.environ["XDG_CACHE_HOME"] = str(folder)  # The commands' own compilation cache starts empty.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Three processes share the device at first.
        benchmark(folder, args)


if __name__ == "__main__":
    main()
