"""Reads what `torch.save` writes, without PyTorch: the zip format, and the legacy one from before version 1.6."""

import dataclasses
import functools
import io
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeGuard

import jax.numpy as jnp
import numpy as np

from jaxvae.checkpoints import _pickle
from jaxvae.checkpoints._errors import MAX_HEADER_BYTES, CheckpointError, check_header_size, listing, truncated
from jaxvae.checkpoints._pickle import Malformed, Name, Skipped
from jaxvae.checkpoints._tensors import FLOAT_DTYPES, INTEGER_DTYPES, Contents, LazyTensor, PinnedFile

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a zip member: the magic, then the lengths of its name and extra field

_Extent = tuple[int, int]  # where something starts in the file, and its length, in bytes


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

# The functions that rebuild a tensor begin so. One that `_build` does not know makes a sparse or quantised tensor, say.
_TENSOR_BUILDERS = ("torch._utils._rebuild_", "torch._tensor._rebuild_")


@dataclasses.dataclass(frozen=True)
class _Storage:
    """A flat run of `size` elements, kept in the file under `key`."""

    key: str
    dtype: str
    itemsize: int
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


@dataclasses.dataclass(frozen=True)
class _TensorView:
    """A tensor: a strided window that lies wholly inside its storage. Offset and strides count elements."""

    storage: _Storage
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


def _storage_of(reference: object) -> _Storage | Name:
    """Parses a persistent id. The legacy format adds a sixth field, for views, unused since PyTorch 0.4."""
    match reference:
        case ("storage", Name(kind), str(key), _, size) | ("storage", Name(kind), str(key), _, size, None):
            if kind in _STORAGES and _is_count(size):
                return _Storage(key, *_STORAGES[kind], size)
        case ("module", Name() as module_class, *_):  # The legacy format refers to a module's class in this way.
            return module_class
    raise Malformed("it refers to a storage of an unknown kind")


def _build(name: Name, arguments: tuple) -> object:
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
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (
            _TensorView() as view,
            *_,
        ):
            return view
        case "torch._tensor._rebuild_from_type_v2", (Name("torch._utils._rebuild_tensor_v2"), _, tuple(inner), _):
            return _view(inner)
    return Skipped(name)


def _named_views(root: object) -> tuple[dict[str, _TensorView | Skipped], list[str]]:
    """Flattens nested dictionaries: `{"state_dict": {"a.b": tensor}}` gives the name "state_dict.a.b".

    Returns:
        The tensors, with a `Skipped` for each one that cannot be read; and the classes of the other skipped objects.
    """
    views: dict[str, _TensorView | Skipped] = {}
    classes: list[str] = []
    seen: set[int] = set()

    def visit(value: object, path: tuple[str, ...]) -> None:
        if isinstance(value, _TensorView) or (isinstance(value, Skipped) and value.name.startswith(_TENSOR_BUILDERS)):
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


def _view(arguments: tuple) -> _TensorView:
    match arguments[:4]:
        case (_Storage() as storage, offset, tuple(shape), tuple(strides)) if _is_window(offset, shape, strides):
            view = _TensorView(storage, storage.dtype, offset, shape, strides)
        case _:
            raise Malformed("a tensor's offset, shape or strides are not valid")
    if view.span and view.offset + view.span > storage.size:
        raise Malformed(f"a tensor of shape {shape} reaches past the end of its storage of {storage.size} elements")
    if len(arguments) == 7 and isinstance(arguments[6], dict) and arguments[6].get("neg"):
        raise Malformed("a tensor is stored with its sign flipped; save tensor.resolve_neg() instead")
    return view


def _is_window(offset: object, shape: tuple[object, ...], strides: tuple[object, ...]) -> bool:
    return len(shape) == len(strides) <= _MAX_AXES and all(map(_is_count, (offset, *shape, *strides)))


def _is_named(pair: object) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**56


def read_pth(path: Path) -> Contents:
    """Lists a file's tensors without reading them, after checking that each lies inside the file."""
    file = PinnedFile(path)
    try:
        with _HeaderReader(path) as stream:
            is_zip = stream.read(4) == ZIP_MAGIC
            stream.seek(0)
            root, extents = _index_zip(stream, path) if is_zip else _index_legacy(stream, path)
        views, skipped = _named_views(root)
        if skipped and not views:
            classes = listing((repr(name[:100]) for name in dict.fromkeys(skipped)), 3)
            raise CheckpointError(
                f"{path} holds no plain tensors, and building its {classes} would run code. Nothing was run. "
                "If you trust the file, load it in PyTorch and save its state_dict() alone."
            )
        return Contents({name: _locate(file, name, view, extents) for name, view in views.items()})
    except Malformed as error:
        raise truncated(path, str(error)) from error


class _HeaderReader(io.BufferedReader):
    """A file that refuses large reads, since `zipfile` reads a directory of whatever size the file claims."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.path = path

    def read(self, size: int | None = -1, /) -> bytes:
        check_header_size(size or 0, f"The header of {self.path}")
        return super().read(size)


def _index_zip(stream: BinaryIO, path: Path) -> tuple[object, dict[str, _Extent]]:
    """Returns the root object and the storages' extents, from NAME/data.pkl and the uncompressed NAME/data/KEY."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except CheckpointError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise Malformed("its zip directory is missing or broken") from error
    if "data.pkl" not in members:
        raise CheckpointError(f"{path} is a zip archive, but not one from torch.save. Unpack it and load its contents.")
    if "constants.pkl" in members:
        raise CheckpointError(f"{path} is a TorchScript program, which would run code. Save its state_dict() instead.")

    def contents(name: str) -> bytes:
        start, length = _extent(stream, path, members[name])
        stream.seek(start)
        return stream.read(length)

    if "byteorder" in members and contents("byteorder") != b"little":
        raise _big_endian(path)
    root = _pickle.evaluate(io.BytesIO(contents("data.pkl")), _build, _storage_of)
    storages = {name.removeprefix("data/"): member for name, member in members.items() if name.startswith("data/")}
    return root, {key: _extent(stream, path, member) for key, member in storages.items()}


def _extent(stream: BinaryIO, path: Path, member: zipfile.ZipInfo) -> _Extent:
    if member.compress_type != zipfile.ZIP_STORED:
        raise CheckpointError(f"{path} was compressed after torch.save wrote it. Load it in PyTorch and save it again.")
    if not 0 <= member.header_offset <= stream.seek(0, io.SEEK_END) - _LOCAL_HEADER.size:
        raise Malformed(f"{member.filename!r} starts outside the file")
    stream.seek(member.header_offset)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if magic != ZIP_MAGIC:
        raise Malformed(f"{member.filename!r} is not where the zip directory says")
    return stream.tell() + name_length + extra_length, member.file_size


def _index_legacy(stream: BinaryIO, path: Path) -> tuple[object, dict[str, _Extent]]:
    """Returns the same from five pickles in a row, which are followed by each storage after its element count."""
    head = io.BytesIO(stream.read(MAX_HEADER_BYTES))
    storages: dict[str, _Storage] = {}

    def remember(reference: object) -> _Storage | Name:
        storage = _storage_of(reference)
        if isinstance(storage, _Storage):
            storages.setdefault(storage.key, storage)
        return storage

    following = functools.partial(_pickle.evaluate, head, _build, remember)
    if following() != _LEGACY_MAGIC:
        raise CheckpointError(f"{path} is a pickle, but not one from torch.save. Save the VAE's state_dict() with it.")
    _version, system, root, keys = (following() for _ in range(4))
    if not (isinstance(system, dict) and isinstance(keys, list)):
        raise Malformed("its list of storages is broken")
    if system.get("little_endian") is False:
        raise _big_endian(path)

    extents, position, end = {}, head.tell(), stream.seek(0, io.SEEK_END)
    for key in keys:
        if not (isinstance(key, str) and key in storages):
            raise Malformed("it lists a storage that no tensor uses")
        storage = storages[key]
        if position + 8 + storage.nbytes > end:
            raise Malformed(f"storage {key!r} reaches past the end of the file")
        stream.seek(position)
        if int.from_bytes(stream.read(8), "little") != storage.size:
            raise Malformed(f"storage {key!r} has another size than its tensors expect")
        extents[key] = (position + 8, storage.nbytes)
        position += 8 + storage.nbytes
    return root, extents


def _big_endian(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is not little-endian. Load it in PyTorch and save it as safetensors.")


def _locate(file: PinnedFile, name: str, view: _TensorView | Skipped, extents: Mapping[str, _Extent]) -> LazyTensor:
    if isinstance(view, Skipped):
        kind = f"made by {view.name[:60]}"
        return LazyTensor((), kind, functools.partial(_refuse, file, name, kind), name)
    storage = view.storage
    if storage.key not in extents:
        raise Malformed(f"the data of {name!r} is missing")
    start, length = extents[storage.key]
    if length != storage.nbytes or start + length > file.size:
        raise Malformed(f"the data of {name!r} should take {storage.nbytes:,} bytes, and does not")
    read = functools.partial(_read, file, name, view, start + view.offset * storage.itemsize)
    return LazyTensor(view.shape, view.dtype, read, name)


def _refuse(file: PinnedFile, name: str, dtype: str) -> NoReturn:
    raise CheckpointError(f"{name!r} in {file.path} has dtype {dtype}, which cannot be read.")


def _read(file: PinnedFile, name: str, view: _TensorView, start: int) -> np.ndarray:
    """Reads only the stretch of the storage that the tensor covers."""
    if view.dtype not in (*FLOAT_DTYPES, *INTEGER_DTYPES):
        _refuse(file, name, view.dtype)
    if not 0 < math.prod(view.shape) <= view.span:  # zero strides would let a tiny file claim any amount of memory
        raise CheckpointError(
            f"{name!r} in {file.path} has shape {view.shape}, but {view.span} stored values. "
            "If it is a broadcast view, save tensor.contiguous() instead."
        )
    file.check_unchanged()
    itemsize = view.storage.itemsize
    flat = np.fromfile(file.path, f"<u{itemsize}", count=view.span, offset=start)
    if flat.size != view.span:
        raise truncated(file.path, f"the data of {name!r} ends early")
    window = np.lib.stride_tricks.as_strided(flat, view.shape, [stride * itemsize for stride in view.strides])
    return window.view(jnp.dtype(view.dtype))
