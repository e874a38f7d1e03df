"""Eight CPU devices for the meshes."""

import os

# Compiling is most of the suite's time, and the models are too small for LLVM's optimiser to pay.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

jax.config.update("jax_num_cpu_devices", 8)
