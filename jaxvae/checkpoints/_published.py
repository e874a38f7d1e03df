"""The models that `family=` can name, with the published values that their weights do not reveal."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxvae.checkpoints._errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Published:
    """A family, or one release of it.

    Attributes:
        class_name: its class in diffusers.
        latent_channels: the width of the latent space that `scaling` describes.
        scaling: the config fields that lead to the diffusion model's latents; empty where the releases disagree.
    """

    class_name: str
    latent_channels: int | None = None
    scaling: Mapping[str, Any] = dataclasses.field(default_factory=dict)


# fmt: off
_WAN_21 = {
    "latents_mean": (
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ),
    "latents_std": (
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
    ),
}
_WAN_22 = {
    "latents_mean": (
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557,
        -0.1382, 0.0542, 0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825,
        -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230,
        -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
        0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ),
    "latents_std": (
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013,
        0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978,
        0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093,
        0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
        0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ),
}
# fmt: on

PUBLISHED = {
    "wan2.1": Published("AutoencoderKLWan", 16, _WAN_21),
    "wan2.2": Published("AutoencoderKLWan", 48, _WAN_22),
    "qwen-image": Published("AutoencoderKLQwenImage", 16, _WAN_21),
    "hunyuan-video": Published("AutoencoderKLHunyuanVideo", 16, {"scaling_factor": 0.476986}),
    "hunyuan-video-1.5": Published("AutoencoderKLHunyuanVideo15", 32, {"scaling_factor": 1.03682}),
    "ltx-video": Published("AutoencoderKLLTXVideo"),
    "ltx-2": Published("AutoencoderKLLTX2Video"),
    "cogvideox": Published("AutoencoderKLCogVideoX"),
    "cogvideox-2b": Published("AutoencoderKLCogVideoX", 16, {"scaling_factor": 1.15258426}),
    "cogvideox-5b": Published("AutoencoderKLCogVideoX", 16, {"scaling_factor": 0.7}),
    "autoencoder-kl": Published("AutoencoderKL"),
    "sd1.5": Published("AutoencoderKL", 4, {"scaling_factor": 0.18215}),
    "sdxl": Published("AutoencoderKL", 4, {"scaling_factor": 0.13025}),
    "sd3": Published("AutoencoderKL", 16, {"scaling_factor": 1.5305, "shift_factor": 0.0609}),
    "flux.1": Published("AutoencoderKL", 16, {"scaling_factor": 0.3611, "shift_factor": 0.1159}),
}

CLASS_NAMES = frozenset(published.class_name for published in PUBLISHED.values())

# Names that pick one release among several of the same shapes, and the family that each belongs to.
RELEASES = {
    **dict.fromkeys(("cogvideox-2b", "cogvideox-5b"), "cogvideox"),
    **dict.fromkeys(("sd1.5", "sdxl", "sd3", "flux.1"), "autoencoder-kl"),
}


def check_family(family: str | None) -> None:
    """Refuses a misspelt `family=` before anything is downloaded."""
    if family is not None and family not in PUBLISHED:
        raise CheckpointError(f"family={family!r} is not known. Choose from {', '.join(PUBLISHED)}.")
