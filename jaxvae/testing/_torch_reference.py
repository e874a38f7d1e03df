"""Runs a PyTorch module as the reference: in other precisions, on copies, and with its layers' calls recorded."""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxvae.checkpoints import TorchModule, TorchTensor
from jaxvae.testing._arrays import first_array, to_numpy

# Tiling in space or time only approximates a model, and some of diffusers' classes have it on by default.
_APPROXIMATIONS = ("use_tiling", "use_framewise_encoding", "use_framewise_decoding")


class TorchCall(NamedTuple):
    """The arguments of one call of a PyTorch module, and the first array that it gave."""

    module: TorchModule
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: np.ndarray


def first_weight(module: TorchModule) -> TorchTensor:
    """Returns a tensor with the device and dtype in which the module works."""
    import torch

    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def to_tensor(x: Any, module: TorchModule) -> Any:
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


def record_torch(
    modules: dict[str, TorchModule], run: Callable[[], Any], *, keep_inputs: bool
) -> dict[str, list[TorchCall]]:
    """Returns the calls of each of `modules` during `run()`."""
    calls: dict[str, list[TorchCall]] = collections.defaultdict(list)
    unfinished = []

    def begin(_module: TorchModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = (args, kwargs) if keep_inputs else ((), {})
        unfinished.append((copied(args), dict(zip(kwargs, copied(kwargs.values()), strict=True))))

    def finish(name: str, module: TorchModule, _args: Any, outputs: Any) -> None:
        args, kwargs = unfinished.pop()
        if (output := first_array(outputs)) is not None:
            calls[name].append(TorchCall(module, args, kwargs, to_numpy(output)))

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(finish, name)))
        run()
    return dict(calls)


@contextlib.contextmanager
def temporarily_set(settings: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Gives each (owner, attribute, value) that value for a while."""
    with contextlib.ExitStack() as restore:
        for owner, name, value in settings:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def as_reference(module: TorchModule) -> Iterator[None]:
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
        temporarily_set((owner, name, False) for owner, name in switches),
    ):
        yield


HALF = ("bfloat16", "float16")
_CASTS = {"bfloat16": "bfloat16", "float16": "half", "float32": "float", "float64": "double"}
"""Maps each dtype, from the coarsest to the finest, to the name of the tensor method that casts to it."""


def dtype_name(array: Any) -> str:
    """Returns the name that NumPy and PyTorch share for the dtype of an array or tensor."""
    return str(array.dtype).removeprefix("torch.")


def coarsest(names: Iterable[str]) -> str:
    """Returns the least precise of the floating-point dtypes among `names`, or float32 if there is none."""
    return min(set(names) & _CASTS.keys(), key=list(_CASTS).index, default="float32")


class TorchModel:
    """Holds the user's PyTorch module, and the copies of it in other dtypes that have been asked for.

    Attributes:
        given: The user's module.
        given_dtype: The coarsest dtype among its parameters.
        dtype: The dtype in which it serves as the reference: its own, or float32 if its own is a half precision.
    """

    def __init__(self, module: TorchModule) -> None:
        dtypes = set(map(dtype_name, module.parameters())) & _CASTS.keys()
        self.given, self.given_dtype = module, coarsest(dtypes)
        self.dtype = "float32" if self.given_dtype in HALF else self.given_dtype
        # A module that keeps some layers in float32 does not show how half precision rounds in those.
        is_mixed = self.given_dtype in HALF and len(dtypes) > 1
        self._by_dtype = {} if is_mixed else {self.given_dtype: module}

    @property
    def module(self) -> TorchModule:
        """The module that serves as the reference."""
        return self._in(self.dtype)

    @contextlib.contextmanager
    def running_in(self, dtype: str | None = None) -> Iterator[TorchModule]:
        """Yields a module that computes in `dtype`, by default the reference's, for as long as the context lasts."""
        import torch

        dtype = dtype or self.dtype
        module, default = self._in(dtype), torch.get_default_dtype()
        if module is self.given:
            yield module
            return
        try:
            torch.set_default_dtype(torch.float64 if dtype == "float64" else default)
            with _computing_in(dtype, self.given_dtype):
                yield module
        finally:
            torch.set_default_dtype(default)

    def _in(self, dtype: str) -> TorchModule:
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = _converted(self.given, dtype)
        return self._by_dtype[dtype]


def _converted(module: TorchModule, dtype: str) -> TorchModule:
    """Returns a deep copy of the module, with its parameters and buffers in `dtype`."""
    import torch

    # `deepcopy` refuses a tensor that was computed from parameters, such as the weight under the older weight norm.
    attributes = (value for member in module.modules() for value in vars(member).values())
    copies = {id(value): value.detach().clone() for value in attributes if torch.is_tensor(value)}
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        device = "cpu" if tensor.is_mps else tensor.device  # Apple's GPUs have no float64.
        new = tensor.detach().to(device, getattr(torch, dtype) if tensor.is_floating_point() else None, copy=True)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        copies[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
    return copy.deepcopy(module, copies)


def _computing_in(dtype: str, given_dtype: str) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which code that was written for `given_dtype` also runs on weights in `dtype`.

    Such code names dtypes, as in `x.float()`. Where `dtype` is the wider one, those casts are redirected to it. An
    operation that still refuses its operands, because their dtypes differ or it lacks a half-precision kernel, is
    repeated in float32 or float64.
    """
    import torch

    target = getattr(torch, dtype)
    wide = torch.promote_types(target, torch.float32)
    narrower = {name for name in (given_dtype, "float32") if dtype not in HALF and coarsest((name, dtype)) != dtype}
    dtypes = [getattr(torch, name) for name in narrower]
    casts = [getattr(torch.Tensor, _CASTS[name]) for name in narrower]

    def redirected(value: Any) -> Any:
        return target if isinstance(value, torch.dtype) and value in dtypes else value

    def cast(value: Any, to: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(cast(member, to) for member in value)
        return value.to(to) if torch.is_tensor(value) and value.is_floating_point() else value

    class DtypeMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            if func in casts:
                return args[0].to(target)
            args, kwargs = tuple(map(redirected, args)), {k: redirected(v) for k, v in (kwargs or {}).items()}
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                return cast(func(*cast(args, wide), **{k: cast(v, wide) for k, v in kwargs.items()}), target)

    return DtypeMode()
