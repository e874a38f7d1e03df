"""Measures one work, in jaxvae and in diffusers. JAX and PyTorch are imported late, in the work's own process."""

import concurrent.futures
import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.works import Work

Row = dict[str, Any]


def median_seconds(fn: Callable[[], Any]) -> float:
    """Of at least 3 warm runs, and more while they take under 2 seconds together."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Bench:
    """One work's model and input."""

    def __init__(self, work: Work) -> None:
        import jax
        import numpy as np

        from jaxvae.families import abstract_model, family_for
        from tests import reference

        self.work, self.config = work, reference.config(work.config, published=True)
        self.sizes = abstract_model(self.config)
        has_class = family_for(self.config).in_diffusers
        self.model = reference.torch_model(self.config, device=work.drawn_on) if has_class else None
        self.pixels = (1, *work.size, self.sizes.pixel_channels)
        if work.direction == "encode":
            self.x = reference.random(*self.pixels)
        else:
            self.x = np.random.default_rng(0).standard_normal(self.sizes.latent_shape(self.pixels), np.float32)
        self.on_gpu = jax.default_backend() == "gpu"
        latents = work.checked_latents
        frames = latents and (latents - 1) * self.sizes.time_ratio + 1
        self.checked_in, self.checked_out = (frames, latents) if work.direction == "encode" else (latents, frames)
        self._on_device: dict[str, tuple[Any, Any]] = {}
        self._working_bytes: dict[str, int] = {}
        self._compiled_peer: Any = None

    def _ours(self, variant: str) -> tuple[Any, Any, dict[str, Any]]:
        """The model, the input and the options of a call."""
        import jax
        from flax import nnx

        import jaxvae

        options = dict(self.work.variants[variant])
        dtype = options.pop("dtype", self.work.dtype)
        if dtype not in self._on_device:
            if self.model is None:
                vae = jaxvae.models.build(self.config, dtype=dtype, rngs=nnx.Rngs(0))
            else:
                vae = jaxvae.from_torch(self.model, dtype=dtype)
            self._on_device[dtype] = jax.block_until_ready((vae, jax.device_put(self.x.astype(dtype))))
        return *self._on_device[dtype], options

    def compile(self, variant: str) -> None:
        """Compiles what the variant will run, and notes the compiler's figure for its memory."""
        import jaxvae

        vae, _, options = self._ours(variant)
        options.pop("jit", None)
        options |= {"stream": True, "chunk": 1} if options.pop("step", False) else {}
        vae.compile([self.pixels], direction=self.work.direction, **options)
        plan = jaxvae.plan(vae, self.pixels, direction=self.work.direction, **options)
        self._working_bytes[variant] = plan.working_bytes

    def jaxvae(self, variant: str, profile: bool) -> tuple[Row, Any]:
        """Our figures, and our result unless it is one step's."""
        import jax
        import numpy as np

        from benchmarks.kernel_times import kernel_times

        (vae, x, options), direction = self._ours(variant), self.work.direction
        is_step, is_jitted = options.pop("step", False), options.pop("jit", False)

        def method(vae: Any, *arguments: Any) -> Any:
            return getattr(vae, f"{direction}_step" if is_step else direction)(*arguments, **options)

        arguments = (vae, x[:, 1:2], method(vae, x[:, :1])[1]) if is_step else (vae, x)
        run = jax.jit(method) if is_jitted else method

        def call() -> Any:
            return jax.block_until_ready(run(*arguments))

        y = call()
        y = None if is_step else np.asarray((y.mean if direction == "encode" else y)[:, : self.checked_out], np.float32)
        row: Row = {"seconds": median_seconds(call), "working_gib": self._working_bytes[variant] / 2**30}
        if vae.is_video and not is_step and self.pixels[1] > 1:
            row["frames_a_second"] = self.pixels[1] / row["seconds"]
        if profile:
            row["profile"] = kernel_times(call)[:10]
        return row, y

    def compile_peer(self) -> None:
        """Compiles diffusers' network, which other works may do at the same time."""
        import torch

        model = self._peer(self.work.dtype)
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        for weight in model.parameters():
            weight.data = weight.data.to(memory_format=layouts.get(weight.ndim, torch.preserve_format))
        for module in model.modules():  # HunyuanVideo 1.5 fills its mask row by row, which would be unrolled.
            if hasattr(module, "prepare_causal_attention_mask"):
                torch.compiler.assume_constant_result(module.prepare_causal_attention_mask)
        (model.encoder if self.work.direction == "encode" else model.decoder).compile(dynamic=False)

        def first_calls() -> None:
            # If memory runs out beside the other works, the rest compiles in this one's turn.
            with self._compiled_call(model, benchmark=False) as call, contextlib.suppress(torch.OutOfMemoryError):
                call()
                call()  # A graph break in a later chunk, as in Wan, has the earlier ones compiled again, in pieces.

        # PyTorch keeps cuDNN's plans for each thread, so the timed calls choose theirs anew, on a quiet device.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(first_calls).result()
        self._compiled_peer = model.cpu()  # Until its turn, the other works need the memory.
        torch.cuda.empty_cache()

    def diffusers(self, *, timed: bool) -> tuple[Row, Any, Any]:
        """Its figures, its eager result, and the result in true float32."""
        import torch

        from tests import reference

        def as_ours(y: Any) -> Any:
            return reference.from_torch(y if self.work.direction == "encode" else reference.our_pixels(model, y))

        held_before = torch.cuda.memory_allocated()  # Drawn weights, and the cache of a compiled call that failed
        model = self._peer("float32")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = as_ours(self._peers_call(model, "float32", self.checked_in)())
        model = reference.cast(model, getattr(torch, self.work.dtype))
        call = self._peers_call(model, self.work.dtype, None if timed else self.checked_in)
        y = as_ours(call()[:, :, : self.checked_out])
        if not timed:
            return {}, y, truth
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        row = {"diffusers_seconds": median_seconds(call)}
        if self.on_gpu:
            row["diffusers_peak_gib"] = (torch.cuda.max_memory_allocated() - held_before) / 2**30
        compiled, self._compiled_peer = self._compiled_peer, None
        if compiled:
            with self._compiled_call(compiled.to(model.device), benchmark=True) as call:
                call()
                row["compiled_seconds"] = median_seconds(call)
        return row, y, truth

    def _peer(self, dtype: str) -> Any:
        import torch

        from tests import reference

        return reference.cast(copy.deepcopy(self.model), getattr(torch, dtype)).to("cuda" if self.on_gpu else "cpu")

    def _peers_call(self, model: Any, dtype: str, frames: int | None = None) -> Callable[[], Any]:
        import torch

        from tests import reference

        x, encodes = reference.to_torch(self.x).contiguous().to(model.device), self.work.direction == "encode"
        x = (reference.their_pixels(model, x) if encodes else x)[:, :, :frames].to(getattr(torch, dtype))

        def call() -> Any:
            condition = () if encodes else reference.default_condition(model, x)
            y = getattr(model, self.work.direction)(x, *condition, return_dict=False)[0]
            y = y if torch.is_tensor(y) else y.mean
            if self.on_gpu:
                torch.cuda.synchronize()
            return y

        return call

    @contextlib.contextmanager
    def _compiled_call(self, model: Any, *, benchmark: bool) -> Iterator[Callable[[], Any]]:
        import torch

        # A causal model compiles anew for its first chunks, and past the limit PyTorch would run it eagerly.
        with (
            torch.backends.cudnn.flags(enabled=True, benchmark=benchmark),
            torch._dynamo.config.patch(recompile_limit=64),
        ):
            yield self._peers_call(model, self.work.dtype)
