"""Imports jax-triton without its side effects on a process that also has PyTorch installed."""

import contextlib
import importlib
import importlib.abc
import os
import sys
import threading
from types import ModuleType


def import_jax_triton() -> ModuleType:
    """Imports jax-triton, leaving TRITON_CACHE_DIR as it was and PyTorch unimported."""
    cache_folder = os.environ.get("TRITON_CACHE_DIR")
    try:
        jax_triton = importlib.import_module("jax_triton")
    finally:  # jax-triton blanks the variable, which would break the caller's use of Triton through PyTorch.
        os.environ.pop("TRITON_CACHE_DIR", None)
        if cache_folder is not None:
            os.environ["TRITON_CACHE_DIR"] = cache_folder
    _initialize_triton_without_torch()
    return jax_triton


def _initialize_triton_without_torch() -> None:
    """Triton 3.6 and 3.7 import PyTorch at their first argument, only to recognise tensors. That takes seconds."""
    finder = _HideTorch()
    sys.meta_path.insert(0, finder)
    try:
        with contextlib.suppress(Exception):  # These are private names, and without them only that time is lost.
            from triton._C.libtriton import native_specialize_impl
            from triton.backends.compiler import BaseBackend

            native_specialize_impl(BaseBackend, 0, False, False, True)
    finally:
        sys.meta_path.remove(finder)


class _HideTorch(importlib.abc.MetaPathFinder):
    """An import hook that makes `import torch` fail, on the thread that created it and no other."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def find_spec(self, fullname: str, *_: object, **__: object) -> None:
        if fullname == "torch" and threading.current_thread() is self._thread:
            raise ModuleNotFoundError("PyTorch is hidden while Triton initialises.", name=fullname)
