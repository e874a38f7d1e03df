"""`jaxvae doctor`: what is installed, what will run on it, and whether anything is broken."""

import os
import platform
import shutil
import warnings
from pathlib import Path
from typing import Annotated

import huggingface_hub
import jax
import typer

import jaxvae
from jaxvae.cli._options import Json
from jaxvae.cli._report import report
from jaxvae.cli._speed_test import time_back_ends
from jaxvae.compilation import versions
from jaxvae.compilation.target import default_target
from jaxvae.kernels.conv.diagnosis import Verdict, diagnose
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
        times = time_back_ends([name for name in usable if name != "reference"], target)
        facts["speed"] = [time._asdict() for time in times]
        lines += [f"speed, {times[0].work}:", *(f"  {time}" for time in times)]
    lines += [f"PROBLEM: {problem}" for problem in problems] or ["No problem was found."]
    report(facts | {"problems": problems}, lines, as_json=as_json)
    raise typer.Exit(1 if problems else 0)


def _caches() -> dict[str, tuple[str, int]]:
    """Returns the folder and the size in bytes of each cache that is in use."""
    folders = {
        "compilation": jax.config.values["jax_compilation_cache_dir"],
        "model": huggingface_hub.constants.HF_HUB_CACHE,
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
