"""`jaxvae.plan`."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Unpack

import jax
from jax.sharding import Mesh

from jaxvae.models import VAE, Tiles
from jaxvae.parallel.mesh import TIME, Split
from jaxvae.planning._amounts import parse_bytes
from jaxvae.planning._meshes import choose_axes, make_mesh
from jaxvae.planning._result import DoesNotFit, Plan
from jaxvae.planning._traffic import exchanged_bytes
from jaxvae.runtime import dispatch
from jaxvae.runtime.call import Call
from jaxvae.runtime.fixed_clips import scheduler_for
from jaxvae.runtime.options import Direction, ModelOptions, Options, spelled_out


@spelled_out
def plan(
    vae: VAE,
    shape: Sequence[int],
    *,
    direction: Direction = "decode",
    mesh: Mesh | Literal["auto"] | None = None,
    devices: Sequence[Any] | None = None,
    split: Split | None = None,
    chunk: int | None = None,
    memory: int | str | None = None,
    stream: bool = False,
    tiles: Tiles | bool | None = None,
    as_uint8: bool = False,
    **options: Unpack[ModelOptions],
) -> Plan:
    """Compiles `vae.encode` or `vae.decode` for a size without running it, and says what it will take.

    Nothing of that size is allocated, so it may be one that does not fit. These are the very programs that the call
    runs outside `jit`, so it then has little or nothing left to compile.

    Args:
        vae: A model. Only the shapes of its weights are used, so one from `nnx.eval_shape` will do.
        shape: The shape of the pixels, in either direction: (batch, time, height, width, 3), without time for images.
        direction: Which half of the model to plan.
        mesh: As for the model, or "auto" to choose one over `devices`.
        devices: For an automatic mesh; by default all of JAX's. Giving them implies `mesh="auto"`.
        split: As for the model.
        chunk: As for the model.
        memory: A budget for each device, in bytes or like "12GiB". Without a `chunk`, the largest of 1, 2, 4, 8 and 16
            that fits is chosen. If nothing fits, a ValueError says what it would take.
        stream: Plan `encode_step` or `decode_step`, called with one chunk at a time, in place of one call.
        tiles, as_uint8: As for the model.
        **options: Other keywords of the call, such as `implementation`, `precision` and `timestep`.
    """
    if not isinstance(vae, VAE):
        raise ValueError(
            f"plan takes a jaxvae.VAE, not a {type(vae).__name__}. Make one of your own networks with "
            "jaxvae.VAE(encoder, decoder, latent_channels=...). For any other model, compile "
            "jax.jit(jaxvae.shard(model, mesh)), and read its memory_analysis() and jaxvae.planning.exchanged_bytes."
        )
    given = dispatch.input_shape(vae.spec, vae, direction, tuple(shape), stream=stream)
    budget, latents = parse_bytes(memory) if isinstance(memory, str) else memory, vae.latent_shape(shape)
    chosen: Options = {**options, "mesh": _choose_mesh(mesh, devices, split, latents), "split": split, "chunk": chunk}
    call = Call.of(vae.spec, direction, given, chosen, arrays=vae, tiles=tiles, as_uint8=as_uint8)
    frames = given[TIME] if vae.is_video else 1

    @functools.cache
    def measure(chunk: int | None) -> Plan:
        return _measure(dataclasses.replace(call, chunk=chunk), vae, frames, chosen, stream)

    if budget is None:
        return measure(call.chunk)
    chunks = [call.chunk] if call.chunk else scheduler_for(call).chunks_to_try(frames)
    fitting = bisect.bisect(chunks, budget, key=lambda chunk: measure(chunk).memory_bytes)
    if fitting == 0:
        raise DoesNotFit(measure(chunks[0]), budget, dataclasses.replace(call, chunk=chunks[0]).memory_advice())
    return measure(chunks[fitting - 1])


def _choose_mesh(mesh: Any, devices: Sequence[Any] | None, split: Split | None, latents: tuple[int, ...]) -> Any:
    if devices is None and mesh != "auto":
        return mesh
    if mesh not in (None, "auto") or split is not None:
        raise ValueError("An automatic mesh takes `devices` alone. Drop mesh and split, or drop devices and 'auto'.")
    if devices is not None and (not isinstance(devices, Sequence) or not devices):
        raise ValueError(f"devices={devices!r} must be a list of devices, such as jax.devices()[:4].")
    devices = devices or jax.devices()
    return make_mesh(choose_axes(latents[0], latents[-3], latents[-2], len(devices)), devices)


def _measure(call: Call, vae: VAE, frames: int, options: Options, stream: bool) -> Plan:
    """Compiles each distinct call, and keeps the memory of the largest and the exchanges of all."""
    precompiled, mesh = dispatch.precompile(call, vae, frames, options, stream=stream), call.place.mesh
    assert mesh is None or isinstance(mesh, Mesh), "precompile refuses to be traced"
    shapes = call.shape(frames), call.spec.result_shape(call.direction, call.shape(frames))
    plans, exchanged = [], 0
    for executable, times, given, result, state in precompiled:
        uses = list(executable.uses(with_state=not stream))
        working = max(use.held + _working_bytes(use.program.wait()) for use in uses)
        held = executable.weight_bytes, given, result, state, working
        plans.append(Plan(call.direction, *shapes, mesh, call.chunk, *held, 0, call.tiles))
        exchanged += times * sum(use.times * exchanged_bytes(use.program.wait()) for use in uses) if mesh else 0
    return dataclasses.replace(max(plans, key=lambda plan: plan.memory_bytes), exchanged_bytes=exchanged)


def _working_bytes(compiled: jax.stages.Compiled) -> int:
    analysis = compiled.memory_analysis()
    if analysis is None:
        raise ValueError("This back end does not report the memory that its programs take, so it cannot be planned.")
    return analysis.temp_size_in_bytes
