"""One device's arithmetic: for each operation, a plain XLA reference and its back ends. It imports as `jaxvae.kernels`.

This file must stay empty. From a checkout's root, transformers imports it in place of Hugging Face's `kernels`.
"""
