"""What the names in a PyTorch pickle mean: checked descriptions of its tensors, and placeholders for the rest."""

import dataclasses
from typing import Any

from jaxvae.checkpoints.formats._pickle import Malformed, Name, Skipped

_MAX_AXES = 32
_MAX_DEPTH = 8
_MAX_NAME_LENGTH = 1024
_MAX_TENSORS = 100_000

# Storage class: the dtype's name and size. Newer dtypes use an untyped storage, and each tensor names its own.
_STORAGES = {
    "torch.FloatStorage": ("float32", 4),
    "torch.HalfStorage": ("float16", 2),
    "torch.BFloat16Storage": ("bfloat16", 2),
    "torch.DoubleStorage": ("float64", 8),
    "torch.LongStorage": ("int64", 8),
    "torch.IntStorage": ("int32", 4),
    "torch.ShortStorage": ("int16", 2),
    "torch.CharStorage": ("int8", 1),
    "torch.ByteStorage": ("uint8", 1),
    "torch.BoolStorage": ("bool", 1),
    "torch.ComplexFloatStorage": ("complex64", 8),
    "torch.ComplexDoubleStorage": ("complex128", 16),
    "torch.QInt8Storage": ("qint8", 1),
    "torch.QUInt8Storage": ("quint8", 1),
    "torch.QInt32Storage": ("qint32", 4),
    "torch.storage.UntypedStorage": ("untyped", 1),
}

# The functions that rebuild a tensor begin so. One that `build` does not know makes a sparse or quantised tensor, say.
_TENSOR_BUILDERS = ("torch._utils._rebuild_", "torch._tensor._rebuild_")


@dataclasses.dataclass(frozen=True)
class Storage:
    """A flat run of `size` elements, kept in the file under `key`."""

    key: str
    dtype: str
    itemsize: int
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor: a strided window that lies wholly inside its storage. Offset and strides count elements."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def storage_of(reference: Any) -> Storage | Name:
    """Parses a persistent id. The legacy format adds a sixth field, for views, unused since PyTorch 0.4."""
    match reference:
        case ("storage", Name(kind), str(key), _, size) | ("storage", Name(kind), str(key), _, size, None):
            if kind in _STORAGES and _is_count(size):
                return Storage(key, *_STORAGES[kind], size)
        case ("module", Name() as module_class, *_):  # The legacy format refers to a module's class in this way.
            return module_class
    raise Malformed("it refers to a storage of an unknown kind")


def build(name: Name, arguments: tuple) -> Any:
    """Gives what calling `name` stands for, without calling it."""
    match name.dotted, arguments:
        case "collections.OrderedDict", ():
            return {}
        case "collections.OrderedDict", (list(pairs),):  # As Python 2 pickles it.
            return {pair[0]: pair[1] for pair in pairs if _is_named(pair)}
        case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", _:
            return _view(arguments)
        case "torch._utils._rebuild_tensor_v3", (_, _, _, _, _, _, Name(dtype), *_):
            # Only dtypes that no VAE may have, such as float8, come this way. They are listed but never read.
            return dataclasses.replace(_view(arguments), dtype=f"untyped {dtype[:40]}")
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (View() as view, *_):
            return view
        case "torch._tensor._rebuild_from_type_v2", (Name("torch._utils._rebuild_tensor_v2"), _, tuple(inner), _):
            return _view(inner)
    return Skipped(name)


def named_views(root: Any) -> tuple[dict[str, View | Skipped], list[str]]:
    """Flattens nested dictionaries: `{"state_dict": {"a.b": tensor}}` gives the name "state_dict.a.b".

    Returns:
        The tensors, with a `Skipped` for each one that cannot be read; and the classes of the other skipped objects.
    """
    views: dict[str, View | Skipped] = {}
    classes: list[str] = []
    seen: set[int] = set()

    def visit(value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, View) or (isinstance(value, Skipped) and value.name.startswith(_TENSOR_BUILDERS)):
            if sum(map(len, path)) > _MAX_NAME_LENGTH:
                raise Malformed(f"a tensor's name is over the limit of {_MAX_NAME_LENGTH} characters")
            if len(views) >= _MAX_TENSORS:
                raise Malformed(f"it is over the limit of {_MAX_TENSORS:,} tensors")
            if views.setdefault(".".join(path), value) is not value:
                raise Malformed(f"two tensors are named {'.'.join(path)!r}")
        elif isinstance(value, dict) and id(value) not in seen and len(path) < _MAX_DEPTH:
            seen.add(id(value))  # a pickle can hold cycles
            classes.extend([value.name] if isinstance(value, Skipped) else [])
            for key, item in value.items():
                visit(item, (*path, key))

    visit(root, ())
    return views, classes


def _view(arguments: tuple) -> View:
    match arguments[:4]:
        case (Storage() as storage, offset, tuple(shape), tuple(strides)) if len(shape) == len(
            strides
        ) <= _MAX_AXES and all(map(_is_count, (offset, *shape, *strides))):
            view = View(storage, storage.dtype, offset, shape, strides)
        case _:
            raise Malformed("a tensor's offset, shape or strides are not valid")
    if view.span and view.offset + view.span > storage.size:
        raise Malformed(f"a tensor of shape {shape} reaches past the end of its storage of {storage.size} elements")
    if len(arguments) == 7 and isinstance(arguments[6], dict) and arguments[6].get("neg"):
        raise Malformed("a tensor is stored with its sign flipped; save tensor.resolve_neg() instead")
    return view


def _is_named(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**56
