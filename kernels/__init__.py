"""One device's arithmetic: per op, a plain XLA reference and a file per back end. It imports as `jaxvae.kernels`."""

# From the root of a checkout this folder hides Hugging Face's `kernels`, which transformers imports. Step aside.
if __name__ == "kernels":
    import importlib.machinery
    import importlib.util
    import os
    import sys

    _root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    _spec = importlib.machinery.PathFinder.find_spec("kernels", [p for p in sys.path if os.path.realpath(p) != _root])
    if _spec is not None and _spec.loader is not None:
        sys.modules["kernels"] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["kernels"])
