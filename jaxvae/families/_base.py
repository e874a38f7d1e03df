"""A model that is built from a config."""

from collections.abc import Mapping
from typing import Any, ClassVar

from flax import nnx

from jaxvae.models import VAE
from jaxvae.models.config import Config
from jaxvae.models.options import float_dtype, precision_name


class ConfiguredVAE(VAE):
    _class_name: ClassVar[str]
    _defaults: ClassVar[Mapping[str, Any]]
    _fixed: ClassVar[Mapping[str, Any]] = {}
    _ignored: ClassVar[frozenset[str]] = frozenset()

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        dtype: Any = "float32",
        param_dtype: Any = None,
        precision: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = Config.complete(config, self._class_name, self._defaults, self._fixed, self._ignored)
        self.dtype = float_dtype("dtype", dtype)
        self.precision = precision_name(precision)
        self._build(self.config, rngs)
        stored = self.dtype if param_dtype is None else float_dtype("param_dtype", param_dtype)
        for _, parameter in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            if parameter.ndim:  # LTX's one scalar multiplies angles, where half precision would triple the error.
                parameter.set_value(parameter[...].astype(stored))

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        raise NotImplementedError
