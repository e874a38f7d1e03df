"""Trains the demo model on pictures set in motion, and reports PSNR on held-out pictures.

    python examples/train_demo.py start --seconds 300 --batch 2 --frames 9 --size 48
    python examples/train_demo.py demo --model start --steps 250 --batch 2 --frames 25 --size 48

The result is a folder in diffusers' format. To train a model on your own videos, see `jaxvae finetune`.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import clips
import demo_model
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxvae

KL_WEIGHT = 1e-4  # on the mean over latents; enough to keep them near unit scale
WARM_UP, DECAY = 0.02, 0.8  # shares of the training time


def make_step(
    graph: nnx.GraphDef, rest: nnx.State, optimizer: optax.GradientTransformation, args: argparse.Namespace
) -> Callable[..., Any]:
    """One compiled program that makes a batch, takes it through the model and updates the parameters."""

    def random_batch(key: jax.Array, pictures: jax.Array) -> jax.Array:
        keys = jax.random.split(key, args.batch)
        return jax.vmap(lambda key: clips.random_clip(key, pictures, args.frames, args.size))(keys)

    def loss(params: nnx.State, x: jax.Array, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        vae = nnx.merge(graph, params, rest)
        x = x if vae.is_video else x[:, 0]
        # A chunk longer than the clip leaves no loop in the program, which makes the backward pass much faster.
        options = {"implementation": "xla", "chunk": args.frames, "remat": args.remat}
        posterior = vae.encode(x, **options)
        z = posterior.sample(key)
        errors = jnp.square(vae.decode(z, **options).astype(x.dtype) - x).reshape(len(x), -1).mean(1)
        z = z.astype(x.dtype).reshape(-1, vae.latent_channels)
        metrics = {"psnr": psnr(errors).mean(), "mean": z.mean(0), "square": (z * z).mean(0)}
        return jnp.sqrt(errors + 1e-5).mean() + KL_WEIGHT * posterior.kl().sum() / z.size, metrics

    def step(params: nnx.State, moments: Any, pictures: jax.Array, count: jax.Array, rate: jax.Array) -> Any:
        data_key, noise_key = jax.random.split(jax.random.fold_in(jax.random.key(args.seed), count))
        gradients, metrics = jax.grad(loss, has_aux=True)(params, random_batch(data_key, pictures), noise_key)
        updates, moments = optimizer.update(gradients, moments)
        return jax.tree.map(lambda p, u: p - rate * u, params, updates), moments, metrics

    return jax.jit(step, donate_argnums=(0, 1))


def train(vae: jaxvae.VAE, args: argparse.Namespace, started: float) -> dict[str, np.ndarray]:
    """Updates `vae` until the time or the steps are spent. Returns the metrics, averaged over the last steps."""
    graph, params, rest = nnx.split(vae, nnx.Param, ...)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))
    optimizer = adam if args.model else demo_model.optimizer(params)
    moments, pictures = jax.jit(optimizer.init)(params), jax.device_put(clips.training_pictures())
    step = make_step(graph, rest, optimizer, args)
    params, moments, metrics = jax.block_until_ready(step(params, moments, pictures, 0, 0.0))
    begun, history, reported = time.monotonic(), [], 0
    seconds = max(args.seconds - (begun - started), args.seconds / 3)
    print(f"Compiled after {begun - started:.0f} s on {jax.devices()[0].device_kind}", flush=True)

    for count in itertools.count(1):
        done = count / args.steps if args.steps else (time.monotonic() - begun) / seconds
        rate = args.learning_rate * max(min(done / WARM_UP, 1.0, (1 - done) / DECAY), 0.0)
        previous = metrics
        params, moments, metrics = step(params, moments, pictures, count, rate)
        # Reading the step before keeps the device busy, and the clock honest.
        history.append(jax.device_get(previous))
        if int(done * 20) > reported:
            recent, history, reported = jax.tree.map(lambda *m: np.mean(m, 0), *history), [], int(done * 20)
            print(f"step {count:6}  {time.monotonic() - begun:5.0f} s  {recent['psnr']:5.2f} dB", flush=True)
            if not np.isfinite(recent["psnr"]):
                raise SystemExit(f"Training diverged; nothing was saved. Lower --learning-rate={args.learning_rate}.")
        if done >= 1:
            break
    nnx.update(vae, params)
    return recent


def psnr(mean_squared_error: Any) -> jax.Array:
    """In decibels, for pixels in [-1, 1]."""
    return 10 * jnp.log10(4 / mean_squared_error)


def held_out_psnr(vae: jaxvae.VAE) -> dict[str, float]:
    """PSNR of a round trip, for a panning clip of each picture that training never sees."""
    results = {}
    for name in clips.HELD_OUT:
        x = clips.held_out_clip(name)
        x = x[None] if vae.is_video else x[:1]
        y = np.asarray(vae.decode(vae.encode(x).mean), np.float32)
        results[name] = float(psnr(np.square(y - x).mean()))
    return results


def for_saving(vae: jaxvae.VAE, dtype: str, config: dict[str, Any]) -> jaxvae.VAE:
    """A copy with other fields in its config, and its parameters in `dtype`."""
    copy = nnx.eval_shape(lambda: jaxvae.models.build({**vae.config, **config}, rngs=nnx.Rngs(0)))
    params, rest = nnx.state(vae, nnx.Param, ...)
    nnx.update(copy, jax.tree.map(lambda p: np.asarray(p).astype(jnp.dtype(dtype)), params), rest)
    return copy


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("out", type=Path, help="a new folder for the result")
    add("--model", help="what jaxvae.load takes; left out, the demo network is trained from scratch")
    add("--seconds", type=float, default=160, help="wall time, with compilation; training gets at least a third")
    add("--steps", type=int, help="train for this many steps instead, which is repeatable")
    add("--learning-rate", type=float, help="the peak; by default 2e-5, or 2.5e-3 from scratch")
    add("--batch", type=int, default=8, help="clips in a step")
    add("--frames", type=int, default=17, help="of a training clip")
    add("--size", type=int, default=96, help="height and width of a training clip")
    add("--dtype", choices=("float32", "bfloat16"), help="of the arithmetic; by default bfloat16 on an accelerator")
    add("--save-dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="of the saved weights")
    add("--remat", action="store_true", help="recompute activations, to save memory")
    add("--no-report", action="store_true", help="skip the held-out pictures")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"{args.out} exists and is not an empty folder; choose another name")
    for name in ("seconds", "steps", "learning_rate", "batch", "frames", "size"):
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')}={value} must be positive")
    args.learning_rate = args.learning_rate or (2e-5 if args.model else 2.5e-3)
    args.dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    return args


def main() -> None:
    started, args = time.monotonic(), parse_arguments()
    statistics = {}  # A fine-tuned model keeps those that its diffusion model was trained with.
    if args.model:
        vae = jaxvae.load(args.model, dtype=args.dtype, param_dtype="float32")
        train(vae, args, started)
    else:
        vae = demo_model.untrained(args.dtype, args.seed)
        part = demo_model.framewise(vae)
        metrics = train(part, args, started)
        demo_model.graft(vae, part)
        spread = np.sqrt(np.maximum(metrics["square"] - metrics["mean"] ** 2, 1e-6))
        for name, values in {"latents_mean": metrics["mean"], "latents_std": spread}.items():
            statistics[name] = [round(float(value), 4) for value in values]
    jaxvae.save(for_saving(vae, args.save_dtype, statistics), args.out)
    print(f"Saved {args.out} after {time.monotonic() - started:.0f} s", flush=True)
    if not args.no_report:
        for name, decibels in held_out_psnr(jaxvae.load(args.out)).items():
            print(f"held out: {name:8} {decibels:5.2f} dB")


if __name__ == "__main__":
    main()
