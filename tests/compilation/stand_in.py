"""A kernel that a worker can import quickly, and that tells which process lowered it."""

import os

from jaxvae.compilation.kernel_export import exported_kernel


@exported_kernel
def add_process_id(refused_outside, x):
    assert refused_outside in (None, os.getpid())
    return x + os.getpid()
