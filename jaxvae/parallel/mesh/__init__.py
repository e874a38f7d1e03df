"""Entering a mesh: finding it, placing arrays on it, and telling the layers how their work is split."""

from jaxvae.parallel.mesh._closures import Partial, name_of, partial_as_module
from jaxvae.parallel.mesh._entry import Placement
from jaxvae.parallel.mesh._frozen import refuse_frozen_weights
from jaxvae.parallel.mesh._layout import (
    BATCH,
    DIMENSIONS,
    HEIGHT,
    TIME,
    WIDTH,
    Layout,
    Split,
    ambient_mesh,
    constrain,
    has_settings,
    settings,
    using,
)
from jaxvae.parallel.mesh._mesh import (
    check_dtype,
    concrete_mesh,
    defensive_copy,
    devices_along,
    entered,
    lay,
    replicate,
    run_on_mesh,
)
from jaxvae.parallel.mesh._shard import shard
from jaxvae.parallel.mesh._sizes import (
    AxisName,
    axis_names,
    check_size,
    dimension,
    pad_to,
    participants,
    round_up,
    strip_to,
)
from jaxvae.parallel.mesh._unsplit import Unsplit, unsplit

__all__ = [
    "BATCH",
    "DIMENSIONS",
    "HEIGHT",
    "TIME",
    "WIDTH",
    "AxisName",
    "Layout",
    "Partial",
    "Placement",
    "Split",
    "Unsplit",
    "ambient_mesh",
    "axis_names",
    "check_dtype",
    "check_size",
    "concrete_mesh",
    "constrain",
    "defensive_copy",
    "devices_along",
    "dimension",
    "entered",
    "has_settings",
    "lay",
    "name_of",
    "pad_to",
    "partial_as_module",
    "participants",
    "refuse_frozen_weights",
    "replicate",
    "round_up",
    "run_on_mesh",
    "settings",
    "shard",
    "strip_to",
    "unsplit",
    "using",
]
