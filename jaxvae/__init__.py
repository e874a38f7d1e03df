"""Video autoencoders in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

__all__ = [
    "VAE",
    "from_torch",
    "load",
    "models",
    "nn",
    "parallel",
    "plan",
    "save",
    "shard",
    "stream",
    "testing",
    "translate",
    "translation",
]

# Each name is imported when it is first used, so that the command can start the devices before Flax is imported.
_HOMES = {
    "VAE": "models",
    "from_torch": "translation",
    "load": "translation",
    "plan": "planning",
    "save": "checkpoints",
    "shard": "parallel",
    "stream": "nn.streaming",
    "translate": "translation",
}
_PACKAGES = (
    "checkpoints",
    "families",
    "kernels",
    "metrics",
    "models",
    "nn",
    "parallel",
    "planning",
    "testing",
    "training",
    "translation",
)

if TYPE_CHECKING:
    from jaxvae import models, nn, parallel, testing, translation
    from jaxvae.checkpoints import save
    from jaxvae.models import VAE
    from jaxvae.nn.streaming import stream
    from jaxvae.parallel import shard
    from jaxvae.planning import plan
    from jaxvae.translation import from_torch, load, translate
else:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"jaxvae.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxvae' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"jaxvae.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_PACKAGES})
