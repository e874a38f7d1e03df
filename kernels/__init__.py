"""One device's arithmetic: per op, a plain XLA reference and a file per back end.

This file stays inert, because transformers imports any top-level package named `kernels` that it finds.
"""
