"""Runs a PyTorch module as the exact reference, and records what its submodules take and give."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxvae.testing._arrays import named_arrays

# Tiling in space or time only approximates a model, and some of diffusers' classes have it on by default.
_APPROXIMATIONS = ("use_tiling", "use_framewise_encoding", "use_framewise_decoding")


class TorchCall(NamedTuple):
    """The arguments of one call of a PyTorch module, and the first array that it gave."""

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: np.ndarray

    @property
    def input(self) -> np.ndarray | None:
        return first_array((self.args, self.kwargs))


def to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().copy()  # A later layer may work in place.


def first_array(tree: Any) -> np.ndarray | None:
    return next(map(to_numpy, named_arrays(tree).values()), None)


def first_weight(module: Any) -> Any:
    """Returns a tensor with the device and dtype in which the module works."""
    import torch

    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def to_tensor(x: Any, module: Any) -> Any:
    """Returns a copy of an array or tensor that the module can take. Anything else is left as it is."""
    import torch

    if not hasattr(x, "shape"):
        return x
    if not isinstance(x, torch.Tensor):
        x = np.asarray(x)
        x = torch.tensor(x if x.dtype.kind in "iub" else x.astype(np.float32))
    like = first_weight(module)
    return x.detach().to(like.device, like.dtype if x.is_floating_point() else x.dtype, copy=True).contiguous()


def copied(arguments: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x.detach().clone() if hasattr(x, "detach") else x for x in arguments)


def record(modules: dict[str, Any], run: Callable[[], Any], *, keep_inputs: bool) -> dict[str, list[TorchCall]]:
    """Returns the calls of each of `modules` during `run()`."""
    calls: dict[str, list[TorchCall]] = collections.defaultdict(list)
    unfinished = []

    def begin(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        unfinished.append(
            (copied(args), dict(zip(kwargs, copied(kwargs.values()), strict=True))) if keep_inputs else ((), {})
        )

    def finish(name: str, module: Any, _args: Any, outputs: Any) -> None:
        args, kwargs = unfinished.pop()
        if (output := first_array(outputs)) is not None:
            calls[name].append(TorchCall(module, args, kwargs, output))

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(finish, name)))
        run()
    return dict(calls)


@contextlib.contextmanager
def changed(settings: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Gives each (owner, attribute, value) that value for a while."""
    with contextlib.ExitStack() as restore:
        for owner, name, value in settings:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def exact(module: Any) -> Iterator[None]:
    """Turns off gradients, compilation, tiling, training mode, autocasting and TensorFloat-32 for a while."""
    import torch

    switches = [(module, name) for name in _APPROXIMATIONS if hasattr(module, name)]
    switches += [(member, "training") for member in module.modules()]
    if first_weight(module).is_cuda:
        switches += [(torch.backends.cudnn, "allow_tf32"), (torch.backends.cuda.matmul, "allow_tf32")]
    # Compiled code would pass over the hooks that record layers.
    with (
        torch.no_grad(),
        torch.autocast(first_weight(module).device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),
        changed((owner, name, False) for owner, name in switches),
    ):
        yield
