"""Eight CPU devices for the meshes, and a compiler and a garbage collector that favour their own speed."""

import gc
import os

import jax
import pytest

# Compiling is most of the suite's time, and the models are too small for LLVM's optimiser to pay.
_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAXVAE_WORKERS", "0")  # Tests run side by side as it is.
os.environ["JAXVAE_COMPILE_CACHE"] = "0"  # Tests leave the user's cache folder alone.

jax.config.update("jax_num_cpu_devices", 8)

# Importing and tracing make millions of small objects, which Python would otherwise search for garbage over and over.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def no_known_faults(monkeypatch):
    """Forgets which back ends have failed and been warned of, and keeps this test's faults from the others."""
    monkeypatch.setattr("jaxvae.kernels.fallback._faults", {})
    monkeypatch.setattr("jaxvae.kernels.fallback._warned", set())
    monkeypatch.setattr("jaxvae.kernels.conv.self_check._checks", {})
