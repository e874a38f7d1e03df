"""Finds out what a call will cost, from its compiled program, before it runs."""

from jaxvae.planning._meshes import choose_axes as choose_axes
from jaxvae.planning._meshes import make_mesh as make_mesh
from jaxvae.planning._plan import DoesNotFit as DoesNotFit
from jaxvae.planning._plan import Plan, plan
from jaxvae.planning._plan import format_bytes as format_bytes
from jaxvae.planning._plan import parse_bytes as parse_bytes
from jaxvae.planning._traffic import exchanged_bytes

__all__ = ["Plan", "exchanged_bytes", "plan"]
