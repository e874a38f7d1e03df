"""The published autoencoders. Each has a module or folder, with its networks and a `Family` that describes it.

Nothing here is public. These are the names that the rest of jaxvae uses.
"""

from jaxvae.families.registry import Numerics as Numerics
from jaxvae.families.registry import abstract_model as abstract_model
from jaxvae.families.registry import build as build
from jaxvae.families.registry import by_class as by_class
from jaxvae.families.registry import families as families
from jaxvae.families.registry import family_for as family_for
from jaxvae.families.registry import family_of as family_of
