"""Fine-tunes a VAE on a folder of videos, and reports PSNR and SSIM on videos that it holds out.

    python examples/finetune.py videos/ run/ --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --remat
    python examples/finetune.py videos/ run/ --model demo --train both --mesh batch=2,height=2

The result is run/model, in diffusers' format. After a kill, the same command goes on from the last checkpoint.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import perceptual
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from video_batches import Clips, Video

import jaxvae

KL_WEIGHT = 1e-4  # on the mean over latents; enough to keep them near unit scale
WARM_UP = 0.05  # of the steps


def as_input(vae: jaxvae.VAE, clips: Any) -> Any:
    """uint8 clips as the model takes them. One for pictures takes every frame as a sample."""
    x = clips.astype(np.float32) / 127.5 - 1
    front = (-1, 1) if vae.is_video else (-1,)
    return x.reshape(*front, *x.shape[-3:]) if vae.is_framewise else x


def make_step(
    graph: nnx.GraphDef, optimizer: optax.GradientTransformation, mesh: Mesh, args: argparse.Namespace
) -> Callable[..., Any]:
    """One compiled program that takes a batch through the model and updates the trained parameters."""
    # A chunk longer than the clip leaves no loop in the program, which makes the backward pass much faster.
    options: dict[str, Any] = {"mesh": mesh, "chunk": args.frames, "remat": args.remat}

    def dealt(frames: jax.Array) -> jax.Array:
        """RGB frames, whole, shared out over all the devices."""
        frames = frames.reshape(-1, *frames.shape[-3:])[..., :3]
        return jax.lax.with_sharding_constraint(frames, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))

    def loss(trained: nnx.State, frozen: nnx.State, lpips: Any, clips: jax.Array, key: jax.Array) -> jax.Array:
        vae = nnx.merge(graph, trained, frozen)
        x = as_input(vae, clips)
        posterior = vae.encode(x, **options)
        z = posterior.sample(key)
        y = vae.decode(z, **options).astype(x.dtype)
        value = jnp.abs(y - x).mean()
        if lpips is not None:
            distance = jax.checkpoint(perceptual.LPIPS.__call__) if args.remat else perceptual.LPIPS.__call__
            value += args.lpips_weight * distance(lpips, dealt(y), dealt(x)).mean()
        if args.train == "both":
            divergence = posterior.kl().sum() / z.size
            value += KL_WEIGHT * jnp.where(jnp.isinf(divergence), 0, divergence)  # Infinite with no distribution.
        return value

    def step(state: Any, frozen: nnx.State, lpips: Any, clips: jax.Array, count: int) -> tuple[Any, jax.Array]:
        trained, moments = state
        key = jax.random.fold_in(jax.random.key(args.seed), count)
        value, gradients = jax.value_and_grad(loss)(trained, frozen, lpips, clips, key)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(trained, updates), moments), value

    return jax.jit(step, donate_argnums=0, out_shardings=NamedSharding(mesh, PartitionSpec()))


def train(vae: jaxvae.VAE, clips: Clips, videos: list[Video], mesh: Mesh, args: argparse.Namespace) -> None:
    """Updates `vae`, from the last checkpoint if there is one."""
    everywhere = NamedSharding(mesh, PartitionSpec())
    lpips = None
    if args.lpips_weight:
        lpips = jax.device_put(perceptual.load(args.vgg, args.lpips_heads, args.dtype), everywhere)
    # The decoder alone leaves the latents as a diffusion model knows them.
    chosen = nnx.Param if args.train == "both" else nnx.All(nnx.Param, lambda path, _: path[0] == "decoder")
    graph, trained, frozen = nnx.split(vae, chosen, ...)
    rate = optax.warmup_cosine_decay_schedule(0, args.learning_rate, int(WARM_UP * args.steps), args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.99))
    state, step = (
        jax.device_put((trained, optimizer.init(trained)), everywhere),
        make_step(graph, optimizer, mesh, args),
    )

    with ocp.CheckpointManager(
        (args.out / "checkpoints").resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
    ) as saved:
        if done := saved.latest_step() or 0:
            state = saved.restore(done, args=ocp.args.StandardRestore(state))
            print(f"Resumed after step {done}", flush=True)
        counts, losses = range(done + 1, args.steps + 1), []
        for count, batch in zip(counts, clips.batches(videos, args.batch, args.seed, counts), strict=True):
            state, value = step(state, frozen, lpips, batch, count)
            losses.append(value)
            if count % args.save_every == 0 or count == args.steps:
                recent, losses = np.mean(jax.device_get(losses)), []
                if not np.isfinite(recent):
                    raise SystemExit(f"Training diverged by step {count}. Lower --learning-rate, in a new folder.")
                saved.save(count, args=ocp.args.StandardSave(state))
                saved.wait_until_finished()  # The next step takes over these arrays.
                print(f"step {count:6}  loss {recent:.5f}", flush=True)
    nnx.update(vae, state[0])


def scores(vae: jaxvae.VAE, clips: list[np.ndarray], mesh: Mesh) -> dict[str, float]:
    """The means over all frames of a round trip's PSNR and SSIM, by scikit-image."""
    psnr, ssim = [], []
    for clip in clips:
        x = as_input(vae, clip[None])
        y = np.asarray(vae.decode(vae.encode(x, mesh=mesh).mean, mesh=mesh), np.float32).clip(-1, 1)
        # SSIM compares brightness, so it needs black at 0.
        for original, copy in zip((x.reshape(clip.shape) + 1) / 2, (y.reshape(clip.shape) + 1) / 2, strict=True):
            psnr.append(peak_signal_noise_ratio(original, copy, data_range=1))
            ssim.append(structural_similarity(original, copy, data_range=1, channel_axis=-1))
    return {"psnr": float(np.mean(psnr)), "ssim": float(np.mean(ssim))}


def claim(folder: Path, recipe: dict[str, Any]) -> None:
    """Makes the run's folder, or checks that it holds this very run."""
    file, recipe = folder / "recipe.json", json.loads(json.dumps(recipe, default=str))
    if file.exists():
        earlier = json.loads(file.read_text())
        if changed := [name for name in recipe if recipe[name] != earlier.get(name)]:
            raise ValueError(f"{folder} holds a run with other {', '.join(changed)}; use those, or another folder")
    elif folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} exists and is not an empty folder; choose another name")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(recipe, indent=2))


def run(args: argparse.Namespace) -> None:
    devices = jax.devices()[: math.prod(args.mesh.values())]
    mesh = jax.make_mesh((*args.mesh.values(),), (*args.mesh,), (AxisType.Auto,) * len(args.mesh), devices=devices)
    vae = jaxvae.load(args.model, dtype=args.dtype or "auto", param_dtype="float32", mesh=mesh)
    if vae.dtype == "float16":  # Without loss scaling, its gradients would underflow.
        vae = jaxvae.load(args.model, mesh=mesh)
    args.dtype = vae.dtype.name
    clips = Clips(args.frames, args.size, args.fps, alpha=vae.pixel_channels == 4)
    vae.latent_shape(as_input(vae, np.zeros((1, args.frames, *args.size, vae.pixel_channels))).shape)
    videos = clips.find(args.videos)
    if len(videos) <= args.held_out:
        raise ValueError(f"{args.videos} has {len(videos)} usable videos, too few for --held-out {args.held_out}")
    videos = [videos[index] for index in np.random.default_rng(args.seed).permutation(len(videos))]
    free = ("out", "mesh", "remat", "save_every")  # These may change between a kill and the rest of a run.
    recipe = {name: value for name, value in vars(args).items() if name not in free}
    claim(args.out, recipe | {"videos": sorted(video.path.relative_to(args.videos) for video in videos)})

    held_out = [clips.read(video, 0.5) for video in videos[: args.held_out]]
    results = {"before": scores(vae, held_out, mesh)}
    train(vae, clips, videos[args.held_out :], mesh, args)
    jaxvae.save(vae, args.out / "model", overwrite=True)
    results["after"] = scores(vae, held_out, mesh)
    (args.out / "scores.json").write_text(json.dumps(results, indent=2))
    for name, score in results.items():
        print(f"Held out, {name}: PSNR {score['psnr']:.2f} dB, SSIM {score['ssim']:.4f}")
    print(f"Saved {args.out / 'model'}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> tuple[int, int]:
    height, width = text.split("x")
    return positive(height), positive(width)


def axes(text: str) -> dict[str, int]:
    return {name: positive(count) for name, count in (part.split("=") for part in text.split(","))}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("videos", type=Path, help="a folder with videos at any depth")
    add("out", type=Path, help="a new folder, or that of the run to resume")
    add("--model", required=True, help="what jaxvae.load takes")
    add("--train", choices=("decoder", "both"), default="decoder", help="by default the decoder, so latents stay valid")
    add("--steps", type=positive, default=2000)
    add("--save-every", type=positive, default=100, help="steps between checkpoints")
    add("--learning-rate", type=float, default=2e-5, help="the peak")
    add("--batch", type=positive, default=2, help="clips in a step")
    add("--frames", type=positive, default=17, help="of a clip")
    add("--size", type=size, default=(256, 256), help="HEIGHTxWIDTH of a clip")
    add("--fps", type=float, help="the rate to resample to")
    add("--held-out", type=positive, default=4, help="how many videos are kept for the scores")
    add("--lpips-weight", type=float, default=1.0, help="of the perceptual loss beside the pixels' L1; 0 leaves it out")
    add("--vgg", default=perceptual.VGG, help="VGG-16's weights for LPIPS: a Hub id or a file")
    add("--lpips-heads", type=Path, help="LPIPS's own weights; by default those in the lpips package")
    add("--mesh", type=axes, default={"batch": 1}, help="like batch=2,height=2")
    add("--dtype", choices=("float32", "bfloat16"), help="of the arithmetic; by default as the commands choose")
    add("--remat", action="store_true", help="recompute activations, to save memory")
    add("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if min(args.size) < perceptual.SMALLEST_SIDE:
        parser.error(f"--size must be at least {perceptual.SMALLEST_SIDE} pixels a side, for the perceptual loss")
    try:
        run(args)
    except (ValueError, OSError) as error:
        raise SystemExit(f"finetune.py: {error}") from error


if __name__ == "__main__":
    main()
