"""One device's arithmetic: for each operation, a plain XLA reference and its back ends. It imports as `jaxvae.kernels`.

This folder must have no `__init__.py`. With one, it would hide Hugging Face's `kernels` from a program that runs in a
checkout's root, and transformers would fail to import. This stub lets static tools see the package all the same.
"""
