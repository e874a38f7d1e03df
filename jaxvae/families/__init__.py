"""The published autoencoders. Each has a module or folder here, with its network and a record of all else."""

from jaxvae.families._registry import abstract_model, build, by_class, families, record_for, record_of

__all__ = ["abstract_model", "build", "by_class", "families", "record_for", "record_of"]
