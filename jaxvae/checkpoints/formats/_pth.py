"""Reads what `torch.save` writes, without PyTorch: the zip format, and the legacy one from before version 1.6."""

import functools
import io
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import jax.numpy as jnp
import numpy as np

from jaxvae.checkpoints._errors import MAX_HEADER_BYTES, CheckpointError, check_header_size, listing, truncated
from jaxvae.checkpoints.formats import _pickle
from jaxvae.checkpoints.formats._pickle import Malformed, Name, Skipped
from jaxvae.checkpoints.formats._tensor import FLOAT_DTYPES, INTEGER_DTYPES, Contents, LazyTensor, PinnedFile
from jaxvae.checkpoints.formats._torch_objects import Storage, View, build, named_views, storage_of

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a zip member: the magic, then the lengths of its name and extra field

_Extent = tuple[int, int]  # where something starts in the file, and its length, in bytes


def read_pth(path: Path) -> Contents:
    """Lists a file's tensors without reading them, after checking that each lies inside the file."""
    file = PinnedFile(path)
    try:
        with _HeaderReader(path) as stream:
            is_zip = stream.read(4) == ZIP_MAGIC
            stream.seek(0)
            root, extents = _index_zip(stream, path) if is_zip else _index_legacy(stream, path)
        views, skipped = named_views(root)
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


def _index_zip(stream: BinaryIO, path: Path) -> tuple[Any, dict[str, _Extent]]:
    """The archive holds NAME/data.pkl, and each storage uncompressed as NAME/data/KEY."""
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
    root = _pickle.evaluate(io.BytesIO(contents("data.pkl")), build, storage_of)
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


def _index_legacy(stream: BinaryIO, path: Path) -> tuple[Any, dict[str, _Extent]]:
    """Five pickles in a row, the last of which lists the storages; then each storage, after its element count."""
    head = io.BytesIO(stream.read(MAX_HEADER_BYTES))
    storages: dict[str, Storage] = {}

    def remember(reference: Any) -> Storage | Name:
        storage = storage_of(reference)
        if isinstance(storage, Storage):
            storages.setdefault(storage.key, storage)
        return storage

    following = functools.partial(_pickle.evaluate, head, build, remember)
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


def _locate(file: PinnedFile, name: str, view: View | Skipped, extents: Mapping[str, _Extent]) -> LazyTensor:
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


def _read(file: PinnedFile, name: str, view: View, start: int) -> np.ndarray:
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
