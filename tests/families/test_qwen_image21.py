"""Qwen-Image 2.1 against diffusers."""

import numpy as np
import pytest

from jaxvae.families import abstract_model
from tests import reference
from tests.checkpoints import layouts
from tests.families import checks
from tests.reference import assert_exact, mesh, random, tiny

NAME = "qwen-image-2.1"


def test_one_device():
    checks.check_both_ways(*tiny(NAME), (2, 1, 3, 5))


@pytest.mark.slow
def test_uneven_mesh():
    checks.check_both_ways(*tiny(NAME), (3, 1, 3, 5), mesh=mesh(batch=2, height=2, width=2))


@pytest.mark.slow
def test_gradients():
    checks.check_gradients(*tiny(NAME), (2, 1, 4, 3))


@pytest.mark.slow
def test_every_published_layer_at_a_fraction_of_its_width():
    checks.check_both_ways(*checks.narrow_published(NAME), (1, 1, 5, 4))


@pytest.mark.slow
def test_each_frame_is_a_picture_of_its_own():
    model, vae = tiny(NAME)
    z, x = checks.inputs(vae, (1, 3, 3, 5))
    assert_exact(vae.decode(z)[0], checks.decoded(model, z.swapaxes(0, 1))[:, 0])
    assert_exact(vae.encode(x).mean[0], checks.encoded(model, x.swapaxes(0, 1))[0][:, 0])


def test_published_sizes_and_scaling():
    config, vae = reference.config(NAME, published=True), abstract_model({"_class_name": "AutoencoderKLQwenImage21"})
    assert vae.is_framewise and vae.latent_shape((1, 1, 64, 48, 4)) == (1, 1, 4, 3, 64)
    z = random(2, 1, 3, 2, 64)
    assert_exact(vae.normalize(z), (z - np.array(config["latents_mean"])) / np.array(config["latents_std"]))


def in_comfyui(name, shape):
    """Wan 2.2's authors' names, on kernels that have one tap in time."""
    theirs = {row.name: row.original_name for row in layouts.rows("wan2.2")}
    parts = name.split(".")
    if len(parts) > 2 and parts[1] in ("down_blocks", "up_blocks"):  # It has a stage more than the table.
        stages, members = ("downsamples", 2) if parts[0] == "encoder" else ("upsamples", 3)
        if parts[3] == "resnets":
            rest = theirs[".".join(["encoder.down_blocks.1.resnets.0", *parts[5:]])].split(".", 5)[-1]
            theirs[name] = f"{parts[0]}.{stages}.{parts[2]}.{stages}.{parts[4]}.{rest}"
        else:
            theirs[name] = ".".join([parts[0], stages, parts[2], stages, str(members), *parts[4:]])
    is_causal = name.endswith("weight") and not any(part in parts for part in ("resample", "to_qkv", "proj"))
    return theirs[name], (*shape[:2], 1, *shape[2:]) if is_causal else shape


@pytest.mark.parametrize("layout", [lambda *tensor: tensor, in_comfyui], ids=["diffusers", "comfyui"])
def test_the_published_config_follows_from_shapes(layout):
    config = reference.config(NAME, published=True)
    shapes = {key: tuple(tensor.shape) for key, tensor in layouts.diffusers_skeleton(config).state_dict().items()}
    checkpoint = layouts.interpret_shapes(dict(layout(*tensor) for tensor in shapes.items()))
    assert checkpoint.config | {"dropout": 0.0} == config
    assert checkpoint.tensors.keys() == shapes.keys()
