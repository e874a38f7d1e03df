"""The published autoencoders. Each has a module or folder here, with its network and a record of all else.

Nothing here is public. These are the names that the rest of jaxvae uses.
"""

from jaxvae.families._registry import abstract_model as abstract_model
from jaxvae.families._registry import build as build
from jaxvae.families._registry import by_class as by_class
from jaxvae.families._registry import families as families
from jaxvae.families._registry import record_for as record_for
from jaxvae.families._registry import record_of as record_of
