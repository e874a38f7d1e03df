"""Implements `jaxvae doctor`, which says what is installed, what will run on it, and whether anything is broken."""

import math
import os
import platform
import shutil
import statistics
import timeit
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import jax
import numpy as np
import typer
from flax import nnx
from huggingface_hub import constants as hub_constants

import jaxvae
from jaxvae.cli._options import Json
from jaxvae.cli._report import report
from jaxvae.compilation import versions
from jaxvae.compilation.target import Target, default_target
from jaxvae.families.wan import WAN_2_1
from jaxvae.kernels.diagnosis import Verdict, diagnose
from jaxvae.models import VAE, build
from jaxvae.planning import format_bytes

_PACKAGES = ("jax", "jaxlib", "flax", "jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu", "triton", "jax-triton")
_DTYPES = ("bfloat16", "float16", "float32")


def doctor(
    speed: Annotated[bool, typer.Option("--speed", help="Also time each usable back end, on random weights.")] = False,
    as_json: Json = False,
) -> None:
    """Check the installation: versions, devices, back ends and caches. The status is 1 if something is broken."""
    packages = {"jaxvae": jaxvae.__version__, "python": platform.python_version()}
    packages |= {name: version for name in _PACKAGES if (version := versions.installed(name))}
    lines = [f"versions: {', '.join(f'{name} {version}' for name, version in packages.items())}"]
    try:
        devices = [device.device_kind for device in jax.devices()]
    except RuntimeError as error:
        raise ValueError(f"JAX cannot start its devices, with {lines[0]}. {error}") from error
    target = default_target()
    lines.append(f"devices: {len(devices)} x {devices[0]}, {target}")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jaxvae's .* back end is not used")  # The verdicts say the same.
        verdicts = {dtype: diagnose(target, dtype) for dtype in _DTYPES}
    for dtype, found in verdicts.items():
        lines += [f"{dtype}:", *(f"  {name:11}{status:9}{detail}" for name, status, detail in found)]

    caches = _caches()
    lines += [f"{name} cache: {folder} ({format_bytes(size)})" for name, (folder, size) in caches.items()]
    problems = _problems(verdicts)
    facts: dict[str, object] = {
        "versions": packages,
        "devices": devices,
        "back_ends": {dtype: [verdict._asdict() for verdict in found] for dtype, found in verdicts.items()},
        "caches": {name: {"folder": folder, "bytes": size} for name, (folder, size) in caches.items()},
    }
    if speed:
        usable = [name for name, status, _ in verdicts[target.fast_dtype] if status in ("default", "usable")]
        times = _time_back_ends([name for name in usable if name != "reference"], target)
        facts["speed"] = [time._asdict() for time in times]
        lines += [f"speed, {times[0].work}:", *(f"  {time}" for time in times)]
    lines += [f"PROBLEM: {problem}" for problem in problems] or ["No problem was found."]
    report(facts | {"problems": problems}, lines, as_json=as_json)
    raise typer.Exit(1 if problems else 0)


def _caches() -> dict[str, tuple[str, int]]:
    """Returns the folder and the size in bytes of each cache that is in use."""
    folders = {
        "compilation": jax.config.values["jax_compilation_cache_dir"],
        "model": hub_constants.HF_HUB_CACHE,
    }
    return {name: (str(folder), _size(Path(folder))) for name, folder in folders.items() if folder}


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def _problems(verdicts: dict[str, list[Verdict]]) -> list[str]:
    everything = (verdict for found in verdicts.values() for verdict in found)
    problems = list(dict.fromkeys(f"{name} {detail}" for name, status, detail in everything if status == "broken"))
    is_hidden = jax.config.values["jax_platforms"] or os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi") and not is_hidden:
        remedy = versions.remedy("gpu", "triton", "jax-triton")
        problems.append(f"NVIDIA's driver is installed, but JAX finds no GPU. {remedy}")
    return problems


_SPEED_CONFIG = {"_class_name": WAN_2_1.class_name}  # The defaults of this class are Wan 2.1's published config.
_SIZE, _CPU_SIZE = (17, 480, 832), (5, 32, 48)
_WARM_CALLS = 5


class BackEndTime(NamedTuple):
    """What one back end took. `difference` is from the last back end's result, as a share of that result's norm."""

    back_end: str
    work: str
    first_seconds: float
    seconds: float
    difference: float

    def __str__(self) -> str:
        return (
            f"{self.back_end:11}{self.seconds:.4f} s warm, {self.first_seconds:.1f} s for the first call, "
            f"difference {self.difference:.1e}"
        )


def _time_back_ends(names: Sequence[str], target: Target) -> list[BackEndTime]:
    """Decodes one clip with each of the named back ends, in the device's fastest dtype."""
    vae, size = _random_model(target.fast_dtype), _CPU_SIZE if target.platform == "cpu" else _SIZE
    work = f"Wan 2.1 decode of {'x'.join(map(str, size))} in {target.fast_dtype}"
    z = jax.device_put(np.random.default_rng(0).standard_normal(vae.latent_shape((1, *size, 3)), np.float32))

    def measure(name: str) -> tuple[list[float], np.ndarray]:
        def decode() -> jax.Array:
            return vae.decode(z, implementation=name).block_until_ready()

        return timeit.repeat(decode, number=1, repeat=1 + _WARM_CALLS), np.asarray(decode(), np.float32)

    runs = {name: measure(name) for name in names}
    expected, norm = runs[names[-1]][1], np.linalg.norm
    return [
        BackEndTime(name, work, first, statistics.median(warm), float(norm(y - expected) / norm(expected)))
        for name, ((first, *warm), y) in runs.items()
    ]


def _random_model(dtype: str) -> VAE:
    """Returns Wan 2.1 with weights that NumPy draws, which spares compiling an initialiser for each shape."""
    generator = np.random.default_rng(0)

    def draw(weight: jax.ShapeDtypeStruct) -> jax.Array:
        noise = generator.standard_normal(weight.shape, np.float32)
        values = noise / math.sqrt(math.prod(weight.shape[:-1])) if weight.ndim > 1 else 1 + 0.1 * noise
        return jax.device_put(values.astype(weight.dtype))

    return jax.tree.map(draw, nnx.eval_shape(lambda: build(_SPEED_CONFIG, dtype=dtype, rngs=nnx.Rngs(0))))
