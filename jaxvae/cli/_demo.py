"""Implements `jaxvae demo`."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike
from typer import Argument, Option

from jaxvae import checkpoints
from jaxvae.cli._options import Json, LoadOptions, Overwrite
from jaxvae.cli._report import PSNRMeter, progress, report, timed
from jaxvae.cli._setup import find_devices, parse_mesh
from jaxvae.models import VAE
from jaxvae.planning import make_mesh
from jaxvae.video import Clip, OverwriteGuard, VideoReader, check_not_an_input, check_target, to_uint8, video_writer

_FRAMES, _HEIGHT, _WIDTH, _RATE = 17, 144, 192, Fraction(12)
_PIXELS_PER_FRAME = (1, 3)
_ORIGIN = "the demo"


def demo(
    target: Annotated[Path, Argument(metavar="[OUT]", help="The side-by-side video.")] = Path("jaxvae-demo.mp4"),
    mesh: Annotated[str, Option(help="How to split the second run over CPU devices.")] = "height=2,width=2",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Take a short clip through the small bundled model, on one device and on a mesh. Needs no download."""
    axes = parse_mesh(mesh)
    check_not_an_input(target, LoadOptions().files("demo"))
    check_target(target, _FRAMES, _RATE, OverwriteGuard(_ORIGIN, overwrite))
    # Any machine can divide its CPU into a mesh, and few have several accelerators.
    devices = find_devices(math.prod(axes.values()), "cpu")
    writer = video_writer(target, Clip(_HEIGHT, 3 * _WIDTH, _RATE), origin=_ORIGIN, overwrite=overwrite)
    with writer as write, timed() as timing, progress("demo", 4, "pass") as bar, jax.default_device(devices[0]):
        vae, clip, results = checkpoints.load("demo"), _panning_clip(), []
        for where in (None, make_mesh(axes, devices)):
            latents = _run_once(VAE.encode, vae, clip[None] / np.float32(127.5) - 1, where).mean
            bar.update()
            results.append(np.asarray(_run_once(VAE.decode, vae, latents, where))[0])
            bar.update()
        single, sharded = (to_uint8(result, "the demo's result") for result in results)
        write(np.concatenate([clip, single, sharded], axis=2))
    meter, difference = PSNRMeter(), float(np.abs(results[0] - results[1]).max())
    meter.add(clip, single)
    facts = {"output": str(target), "mesh": axes, "psnr": meter.psnr, "difference": difference, **vars(timing)}
    lines = [
        f"Wrote {target}: the original, the result on one device, and the result on the mesh {mesh}",
        f"Model: a small demo with Wan 2.1's architecture, {clip.shape} <-> {latents.shape[1:]}",
        f"PSNR: {meter.psnr:.2f} dB",
        f"Largest difference between one device and {len(devices)}: {difference:.1e}, with pixels in [-1, 1]",
        f"Time: {timing}",
    ]
    report(facts, lines, as_json=json)


def _run_once(method: Callable[..., Any], vae: VAE, x: ArrayLike, mesh: Mesh | None) -> Any:
    """Compiles with the least optimisation, which would cost a single small call far more than it saves."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.block_until_ready(jax.jit(functools.partial(method, mesh=mesh), compiler_options=options)(vae, x))


def _panning_clip() -> np.ndarray:
    """Returns a window that moves across the bundled picture, which the demo model was not trained on."""
    with resources.as_file(resources.files("jaxvae") / "data" / "demo.jpg") as path:
        (picture,) = VideoReader(path)
    slack = np.subtract(picture.shape[:2], (_HEIGHT, _WIDTH))
    travel = np.minimum(np.multiply(_PIXELS_PER_FRAME, _FRAMES - 1), slack)
    corners = np.linspace((slack - travel) // 2, (slack + travel) // 2, _FRAMES).round().astype(int)
    return np.stack([picture[top : top + _HEIGHT, left : left + _WIDTH] for top, left in corners])
