"""Describes what jaxvae promises. Run against a checkout of a release, it writes the data of `test_released.py`:

PYTHONPATH=CHECKOUT python -P tests/released.py
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from flax import nnx

import jaxvae
import jaxvae.cli
import jaxvae.video

DATA = Path(__file__).parent / "data" / "released"
PACKAGES = ("", ".models", ".nn", ".parallel", ".planning", ".checkpoints", ".testing", ".video", ".cli")
COMMANDS = ("demo", "roundtrip", "encode", "decode", "convert", "plan")


def resolve(name):
    """`"jaxvae.nn:Conv.advance"` to the object."""
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def parameters(function):
    """[name, kind, default] of each. A default that is not a plain value counts only as being there."""
    is_class = inspect.isclass(function)
    found = list(inspect.signature(function.__init__ if is_class else function).parameters.values())[is_class:]
    return [[parameter.name, parameter.kind.name, _described(parameter.default)] for parameter in found]


def _described(default):
    if default is inspect.Parameter.empty:
        return "required"
    return repr(default) if isinstance(default, str | int | float | tuple | None) else "optional"


def flags(command):
    with mock.patch.dict("os.environ", COLUMNS="200"), contextlib.redirect_stdout(io.StringIO()) as text:
        jaxvae.cli.main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue())))


def variables(config):
    """Each variable's path, with its type and shape."""
    rngs = nnx.Rngs()
    rngs.default = lambda: key
    key = jax.random.key(0)
    vae = jax.eval_shape(lambda: jaxvae.models.build(config, rngs=rngs))
    return {
        "/".join(map(str, path)): f"{'Param' if isinstance(variable, nnx.Param) else 'other'} {variable.shape}"
        for path, variable in nnx.to_flat_state(nnx.state(vae))
    }


def _interface():
    names = ["jaxvae.kernels.cat_pad:causal_cat_pad", "jaxvae.diffusers:PipelineVAE"]
    for package in PACKAGES:
        names += [f"jaxvae{package}:{name}" for name in importlib.import_module(f"jaxvae{package}").__all__]
    for name in [name for name in names if inspect.isclass(resolve(name)) and name != "jaxvae:VAE"]:
        ours = [cls for cls in resolve(name).__mro__ if cls.__module__.startswith("jaxvae")]
        names += sorted({f"{name}.{member}" for cls in ours for member in vars(cls) if not member.startswith("_")})
    # A stream's state is not an interface, and the pipeline adapter's methods are those of diffusers.
    names = [name for name in names if "StreamState." not in name and "PipelineVAE." not in name]
    made_by_us = ("VAE", "StreamState", "Plan", "Report", "CheckpointError", "Layer")
    return {
        name: parameters(resolve(name)) if callable(resolve(name)) and name.split(":")[1] not in made_by_us else None
        for name in names
    }


def _configs():
    reference = runpy.run_path(str(Path(__file__).parent / "reference.py"))
    configs = {name: reference["config"](name) for name in reference["TINY"]}
    configs["wan2.1"]["attn_scales"] = [0.5]
    depths = dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1,) * 5)
    return configs | {"ltx-video-0.9.0": {"_class_name": "AutoencoderKLLTXVideo", **depths}}


def _write_json(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text(f"{{\n{lines}\n}}\n")


def _write_model_and_latents():
    config = {"_class_name": "AutoencoderKLWan", "base_dim": 4, "z_dim": 2, "dim_mult": [1, 1], "num_res_blocks": 1}
    config |= {"temperal_downsample": [True], "latents_mean": [0.5, -1], "latents_std": [2, 3]}
    rng = np.random.default_rng(0)
    vae = jaxvae.models.build(config, rngs=nnx.Rngs(0))
    vae = jax.tree.map(lambda weight: weight * 0.5 + rng.normal(0, 0.03, weight.shape).astype(np.float32), vae)
    jaxvae.save(vae, DATA / "model", overwrite=True)
    with tempfile.TemporaryDirectory() as folder:
        jaxvae.video.write_video(f"{folder}/clip.mp4", rng.uniform(-1, 1, (4, 6, 10, 3)).astype(np.float32))
        assert not jaxvae.cli.main(["encode", f"{folder}/clip.mp4", f"{DATA}/clip.latent", "--model", f"{DATA}/model"])
    latents = np.stack(list(jaxvae.video.LatentReader(DATA / "clip.latent")))
    pixels, normalized = vae.decode(latents[None]), vae.normalize(latents[None])
    np.savez(DATA / "expected.npz", latents=latents, pixels=pixels, normalized=normalized)


if __name__ == "__main__":
    _write_json("interface.json", _interface())
    _write_json("flags.json", {command: flags(command) for command in COMMANDS})
    _write_json("variables.json", {name: [config, variables(config)] for name, config in _configs().items()})
    _write_model_and_latents()
