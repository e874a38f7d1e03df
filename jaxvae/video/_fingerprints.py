"""A fingerprint identifies the encoder that made some latents, whatever dtype and layout its checkpoint had.

A digest of the weights would change with their dtype. Rounding keeps each weight's sign, though, and moves a tensor's
root mean square by under 1%, while training flips the signs of weights near zero. So a fingerprint is a digest of all
the signs, which must be equal, and each tensor's root mean square, which must be close. Latent files store it, so its
definition cannot change.
"""

import base64
import hashlib
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np

from jaxvae.models import VAE

_STEPS_PER_OCTAVE = 256
_TOLERANCE = 4  # In steps, which is 1.1%.
_FLOOR = 2.0**-16  # It is added to each root mean square, because float16 rounds smaller values coarsely.
_LEVEL = np.dtype("<i2")

# Keyed by the id of an array that is still alive, so that writing many files reads the weights only once.
_summaries: dict[int, tuple[bytes, int]] = {}


def fingerprint(vae: VAE) -> str:
    """Returns the fingerprint of a model's encoder, or "" if it has no weights that this process can read."""
    leaves = [leaf for leaf in jax.tree.leaves(vae.encoder) if hasattr(leaf, "dtype")]
    weights = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size]
    if not weights or not all(map(_is_readable, weights)):
        return ""
    signs, levels = zip(*sorted(map(_summary, weights)), strict=True)
    digest = hashlib.sha256(b"".join(signs)).hexdigest()[:32]
    return f"{digest} {base64.b64encode(np.array(levels, _LEVEL).tobytes()).decode()}"


def are_other_encoders(first: str, second: str) -> bool:
    """Tells whether two fingerprints show different encoders. An empty one shows nothing."""
    if not first or not second or first == second:
        return False
    (signs, levels), (other_signs, other_levels) = _parse(first), _parse(second)
    if signs != other_signs or len(levels) != len(other_levels):
        return True
    return bool(np.any(np.abs(levels - other_levels) > _TOLERANCE))


def _parse(text: str) -> tuple[str, np.ndarray]:
    signs, _, levels = text.partition(" ")
    try:
        return signs, np.frombuffer(base64.b64decode(levels), _LEVEL).astype(int)
    except ValueError:  # What is not a fingerprint matches no encoder.
        return text, np.zeros(0, int)


def _is_readable(weight: object) -> bool:
    if isinstance(weight, jax.Array):
        return weight.is_fully_addressable or weight.is_fully_replicated
    return isinstance(weight, np.ndarray | np.generic)


def _summary(weight: jax.Array | np.ndarray) -> tuple[bytes, int]:
    """Returns a digest of a tensor's shape and signs, and its root mean square on a logarithmic scale."""
    if known := _summaries.get(id(weight)):
        return known
    values = np.asarray(weight).astype(np.float32, copy=False).ravel()
    signs = hashlib.sha256(str(list(weight.shape)).encode() + np.packbits(np.signbit(values)).tobytes()).digest()
    size = math.sqrt(np.einsum("i,i", values, values, dtype=np.float64) / values.size)
    summary = signs, round(_STEPS_PER_OCTAVE * math.log2(size + _FLOOR)) if size < 2.0**127 else np.iinfo(_LEVEL).max
    if isinstance(weight, jax.Array):  # A NumPy array could be changed in place.
        _summaries[id(weight)] = summary
        weakref.finalize(weight, _summaries.pop, id(weight), None)
    return summary
