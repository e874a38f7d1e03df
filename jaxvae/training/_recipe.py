"""Holds the settings that decide what weights a run reaches."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

import optax

from jaxvae.metrics import SMALLEST_SIDE
from jaxvae.models import VAE
from jaxvae.video import Clip, caching, check_selection

_CLIP_FRAMES, _FRAMES_OF_A_READ = 17, 16
_LEAST_COUNTS = {"steps": 1, "batch": 1, "accumulate": 1, "steps_per_read": 1}
_LEAST_COUNTS |= {"warmup": 0, "adversarial_start": 0, "held_out": 0, "seed": 0}
_RATES = ("learning_rate", "discriminator_learning_rate", "fps")
_WEIGHTS = ("lpips_weight", "kl_weight", "adversarial_weight")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a run, which are keywords of `finetune` and flags of the command.

    Attributes:
        steps: The updates in all. It is the only setting that can change once a run has a checkpoint.
        train: "decoder" leaves the latents as a diffusion model knows them. "both" trains the encoder too.
        size: The height and width of a clip.
        frames: The length of a clip. The default is the model's shortest from 17 on, or from 1 on for an image model
            or a folder of pictures.
        fps: The rate to resample videos to. By default each keeps its own.
        crop: "random" takes any part of a picture, at any scale between covering `size` and its own. "middle" scales
            it to cover `size`, and takes the middle.
        batch: The clips that go through the model at once, over all devices and processes. The default is 8 of one
            frame, or else 2.
        accumulate: The batches whose gradients are averaged for each step.
        steps_per_read: The steps that take consecutive clips from one place in a video, since seeking is slow. The
            default reads 16 frames for an image model, and one clip for any other.
        held_out: The files that are kept out of training, for the scores. The default is a fifth, from 1 to 4.
        learning_rate: Adam's peak rate.
        schedule: What the rate does after the warm-up: "cosine" falls to 0 at the last step.
        warmup: The steps over which the rate rises. The default is a twentieth of `steps`.
        ema: The decay of the weights' moving average, which is what is scored and saved. With 0 there is none.
        pixel_loss: The mean absolute error, or the mean squared error.
        lpips_weight: The weight of LPIPS. With 0, it is neither downloaded nor scored.
        kl_weight: The weight of the mean divergence of a latent from the standard normal, if the encoder is trained.
        adversarial_weight: The size of the discriminator's gradient at the decoder's output, as a share of that of the
            other losses. With 0 there is no discriminator.
        adversarial_start: The steps before the discriminator joins in. The default is a tenth of `steps`.
        discriminator_learning_rate: Its constant rate.
        seed: Decides the held-out files, the batches, the latents' noise and the discriminator's first weights.
    """

    steps: int = 2000
    train: Literal["decoder", "both"] = "decoder"
    size: tuple[int, int] = (256, 256)
    frames: int | None = None
    fps: float | None = None
    crop: Literal["random", "middle"] = "random"
    batch: int | None = None
    accumulate: int = 1
    steps_per_read: int | None = None
    held_out: int | None = None
    learning_rate: float = 2e-5
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: int | None = None
    ema: float = 0.999
    pixel_loss: Literal["l1", "l2"] = "l1"
    lpips_weight: float = 1.0
    kl_weight: float = 1e-4
    adversarial_weight: float = 0.0
    adversarial_start: int | None = None
    discriminator_learning_rate: float = 2e-4
    seed: int = 0

    def __post_init__(self) -> None:
        check_selection(0, self.frames, self.size)
        object.__setattr__(self, "size", tuple(map(int, self.size)))
        if min(self.size) < SMALLEST_SIDE:
            raise ValueError(f"size={self.size} must be at least {SMALLEST_SIDE} pixels a side, for the scores")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not (value is None and field.default is None) and (rule := _broken_rule(field, value)):
                raise ValueError(f"{field.name}={value!r} must be {rule}")
            if isinstance(value, numbers.Real):  # JSON takes neither NumPy's numbers nor fractions.
                object.__setattr__(
                    self, field.name, int(value) if isinstance(value, numbers.Integral) else float(value)
                )


def _broken_rule(field: dataclasses.Field, value: Any) -> str | None:
    if get_origin(field.type) is Literal:
        return None if value in get_args(field.type) else " or ".join(map(repr, get_args(field.type)))
    if (least := _LEAST_COUNTS.get(field.name)) is not None:
        is_valid = isinstance(value, numbers.Integral) and least <= int(value) < 2**31
        return None if is_valid else f"a whole number, at least {least} and below 2**31"
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if field.name in _RATES and not 0 < number < math.inf:
        return "a number above 0"
    if field.name in _WEIGHTS and not 0 <= number < math.inf:
        return "a number, at least 0"
    return "at least 0 and below 1, like 0.999" if field.name == "ema" and not 0 <= number < 1 else None


def clip_length(recipe: Recipe, vae: VAE, *, has_videos: bool) -> int:
    """Returns the frames of a clip. It refuses a size or length that the model would have to pad."""
    caching.CacheSettings((recipe.size,), frames=recipe.frames).check_suits(vae)
    wanted = _CLIP_FRAMES if has_videos and not vae.is_framewise else 1
    return recipe.frames or caching.padded_size(vae, wanted, Clip(*recipe.size))[0]


def with_defaults(recipe: Recipe, vae: VAE, frames: int, files: int, *, has_videos: bool) -> Recipe:
    """Fills in the settings whose defaults depend on the model, the data or the number of steps."""
    defaults: dict[str, Any] = {
        "frames": frames,
        "batch": 8 if frames == 1 else 2,
        "steps_per_read": max(_FRAMES_OF_A_READ // frames, 1) if has_videos and vae.is_framewise else 1,
        "held_out": min(max(files // 5, 1), 4, files - 1),
        "warmup": recipe.steps // 20,
        "adversarial_start": recipe.steps // 10,
    }
    return dataclasses.replace(recipe, **{k: value for k, value in defaults.items() if getattr(recipe, k) is None})


def check_effect(recipe: Recipe, given: Mapping[str, object], *, has_own_loss: bool) -> None:
    """Refuses a setting that is given and would do nothing."""
    for names, is_idle, reason in (
        (("pixel_loss", "kl_weight"), has_own_loss, "with a loss of your own"),
        (("kl_weight",), recipe.train == "decoder", "unless train is 'both'"),
        (
            ("adversarial_start", "discriminator_learning_rate"),
            not recipe.adversarial_weight,
            "without a discriminator",
        ),
    ):
        for name in names:
            if is_idle and given.get(name):
                raise ValueError(f"{name} has no effect {reason}; drop it")


def schedule(recipe: Recipe) -> optax.Schedule:
    peak, warmup = recipe.learning_rate, recipe.warmup or 0
    if recipe.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(0, peak, warmup, max(recipe.steps, warmup + 1))
    return optax.linear_schedule(0, peak, warmup) if warmup else optax.constant_schedule(peak)
