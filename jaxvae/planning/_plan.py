"""Plans a call: compiles it without running it, and reads its memory and its traffic from the programs."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Literal, Unpack

import humanize
import jax
from jax.sharding import Mesh

from jaxvae.models import VAE, Tiles
from jaxvae.parallel.mesh import TIME, Split
from jaxvae.planning._meshes import choose_axes, make_mesh
from jaxvae.planning._traffic import exchanged_bytes
from jaxvae.runtime import dispatch
from jaxvae.runtime.call import Call
from jaxvae.runtime.fixed_clips import scheduler_for
from jaxvae.runtime.options import Direction, ModelOptions, Options, spelled_out
from jaxvae.runtime.spec import Shape


@dataclasses.dataclass(frozen=True)
class Plan:
    """What encoding or decoding one size takes. Every number of bytes is for one device.

    Attributes:
        direction: "encode" or "decode".
        input_shape: The shape of the whole input.
        output_shape: The shape of the whole result.
        mesh: The mesh to pass to the model, or None for one device.
        chunk: The chunk to pass to the model, or None for its default.
        weight_bytes: All of the model's weights, which every device holds.
        input_bytes: The input of one call: the whole clip, or a stream's largest step.
        output_bytes: The output of that call.
        state_bytes: A stream's state. A step holds two, the old and the new.
        working_bytes: The compiler's own figure for temporary buffers, and what the call holds between its steps.
        exchanged_bytes: What the busiest device receives from the others, over the whole clip.
        tiles: The tiles that were asked for, or None.
    """

    direction: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    mesh: Mesh | None
    chunk: int | None
    weight_bytes: int
    input_bytes: int
    output_bytes: int
    state_bytes: int
    working_bytes: int
    exchanged_bytes: int
    tiles: Tiles | None = None

    @property
    def memory_bytes(self) -> int:
        """The most that a device holds at once: the weights, input, output, two states and the working memory."""
        return self.weight_bytes + self.input_bytes + self.output_bytes + 2 * self.state_bytes + self.working_bytes

    def __str__(self) -> str:
        axes = ",".join(f"{name}={count}" for name, count in self.mesh.shape.items()) if self.mesh else "one device"
        parts = {
            "weights": self.weight_bytes,
            "input": self.input_bytes,
            "output": self.output_bytes,
            "states": 2 * self.state_bytes,
            "working": self.working_bytes,
        }
        breakdown = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
        tiles = f"; {self.tiles}" if self.tiles else ""
        return (
            f"{self.direction} {self.input_shape} -> {self.output_shape}\n"
            f"  mesh: {axes}; chunk: {self.chunk or 'default'}{tiles}\n"
            f"  memory per device: {format_bytes(self.memory_bytes)} ({breakdown})\n"
            f"  exchanged per device: {format_bytes(self.exchanged_bytes)}"
        )


class DoesNotFit(ValueError):
    """No chunk brings a call within the memory budget. `smallest` is the plan that came nearest."""

    def __init__(self, smallest: Plan, budget: int, advice: str) -> None:
        super().__init__(
            f"To {smallest.direction} {smallest.input_shape} takes {format_bytes(smallest.memory_bytes)} on each "
            f"device, over the budget of {format_bytes(budget)}. {advice}"
        )
        self.smallest = smallest


@spelled_out
def plan(
    vae: VAE,
    shape: Sequence[int],
    *,
    direction: Direction = "decode",
    mesh: Mesh | Literal["auto"] | None = None,
    devices: Sequence[jax.Device] | None = None,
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
        devices: The devices for an automatic mesh; by default all of JAX's. Giving them implies `mesh="auto"`.
        split: The mesh's axes for each dimension, as for the model.
        chunk: The latent frames of a step, as for the model.
        memory: A budget for each device, in bytes or like "12GiB". Without a `chunk`, the largest of 1, 2, 4, 8 and 16
            that fits is chosen. If nothing fits, a ValueError says what it would take.
        stream: Plan `encode_step` or `decode_step`, called with one chunk at a time, in place of one call.
        tiles: Plans blended tiles, as for the model.
        as_uint8: Plans a decode to 8-bit levels.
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


def _choose_mesh(
    mesh: Mesh | Literal["auto"] | None, devices: Sequence[jax.Device] | None, split: Split | None, latents: Shape
) -> Mesh | None:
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


def parse_bytes(text: str) -> int:
    """Reads an amount of memory, such as `512MiB`, `1.5 GB` or `1000000`. A prefix alone, as in `12G`, is binary."""
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([KMGT])(IB|B|)|B|)\s*", text.upper())
    if match is None:
        raise ValueError(f"{text!r} is not an amount of memory; write it like 12GiB or 800MB")
    number, prefix, ending = match.groups()
    return int(float(number) * ((1000 if ending == "B" else 1024) ** ("KMGT".index(prefix) + 1) if prefix else 1))


def format_bytes(size: int) -> str:
    return humanize.naturalsize(size, binary=True)
