"""Runs a diffusers model as the exact reference, recording what chosen modules give. Arrays are channels-last."""

import collections
import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

# Tiling in space or time only approximates the model, and HunyuanVideo has it on by default.
_APPROXIMATIONS = ("use_tiling", "use_framewise_encoding", "use_framewise_decoding")


def run(model: Any, direction: str, x: np.ndarray, timestep: Any = None) -> dict[str, np.ndarray]:
    """The outputs of "encode" or "decode", by their names in a report."""
    samples = [_run_one(model, direction, sample, step) for sample, step in _samples(x, timestep)]
    return _stacked(samples)


def record_blocks(
    model: Any, direction: str, x: np.ndarray, names: Collection[str], timestep: Any = None
) -> dict[str, np.ndarray]:
    """The outputs of those modules among `names` that exist and run, with the model's chunks of time joined."""
    chunks: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def record(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        y = output[0] if isinstance(output, tuple) else output  # CogVideoX's blocks also return their cache
        y = y if y.ndim == 3 else y.movedim(1, -1)  # attention may give (batch, positions, channels)
        chunks[name].append(_to_numpy(y[None] if y.ndim == 4 else y))  # 2-D layers take frames as a batch

    samples = []
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in names:
                hooks.enter_context(module.register_forward_hook(functools.partial(record, name)))
        for sample, step in _samples(x, timestep):
            _run_one(model, direction, sample, step)
            samples.append({name: np.concatenate(parts, axis=1) for name, parts in chunks.items()})
            chunks.clear()
    return _stacked(samples)


def _samples(x: np.ndarray, timestep: Any) -> Iterator[tuple[np.ndarray, float | None]]:
    """One sample at a time, because diffusers' HunyuanVideo 1.5 takes no more."""
    for i in range(len(x)):
        yield x[i : i + 1], None if timestep is None else float(np.broadcast_to(timestep, len(x))[i])


def _stacked(samples: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def _run_one(model: Any, direction: str, x: np.ndarray, timestep: float | None) -> dict[str, np.ndarray]:
    import torch

    tensor = torch.tensor(x).movedim(-1, 1).to(model.device, model.dtype).contiguous()
    with torch.no_grad(), _exact(model):
        if direction == "encode":
            posterior = model.encode(tensor).latent_dist
            outputs = {"encode.mean": posterior.mean, "encode.logvar": posterior.logvar}
        else:
            condition = [] if timestep is None else [torch.tensor([timestep]).to(model.device, model.dtype)]
            outputs = {"decode": model.decode(tensor, *condition).sample}
    return {name: _to_numpy(output.movedim(1, -1)) for name, output in outputs.items()}


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.float().cpu().numpy().copy()  # a later layer may work in place


@contextlib.contextmanager
def _exact(model: Any) -> Iterator[None]:
    """Turns off tiling, dropout and TensorFloat-32 for a while."""
    import torch

    switches = [(model, name) for name in _APPROXIMATIONS if hasattr(model, name)]
    switches += [(module, "training") for module in model.modules()]
    if model.device.type == "cuda":
        switches += [(torch.backends.cudnn, "allow_tf32"), (torch.backends.cuda.matmul, "allow_tf32")]
    with contextlib.ExitStack() as restore:
        for owner, name in switches:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        yield
