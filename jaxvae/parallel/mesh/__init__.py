"""Entering a mesh: finding it, placing arrays on it, and telling the layers how their work is split."""

from jaxvae.parallel.mesh._entry import Placement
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
from jaxvae.parallel.mesh._mesh import check_dtype, concrete_mesh, devices_along, entered, lay, replicate, run_on_mesh
from jaxvae.parallel.mesh._shard import shard, unsplit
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

__all__ = [
    "BATCH",
    "DIMENSIONS",
    "HEIGHT",
    "TIME",
    "WIDTH",
    "AxisName",
    "Layout",
    "Placement",
    "Split",
    "ambient_mesh",
    "axis_names",
    "check_dtype",
    "check_size",
    "concrete_mesh",
    "constrain",
    "devices_along",
    "dimension",
    "entered",
    "has_settings",
    "lay",
    "pad_to",
    "participants",
    "replicate",
    "round_up",
    "run_on_mesh",
    "settings",
    "shard",
    "strip_to",
    "unsplit",
    "using",
]
