"""PyTorch's weights into any Flax model, and out again."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxvae.checkpoints._fill import check_mesh, fill
from jaxvae.checkpoints._mapping import Convert, matched, open_source, rewritten
from jaxvae.checkpoints._projections import as_multihead_attention
from jaxvae.checkpoints._rewriting import Rename
from jaxvae.checkpoints._slots import export


def load_state_dict(
    model: nnx.Module,
    source: Any,
    *,
    rename: Rename | None = None,
    convert: Convert | None = None,
    prefix: str | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    filename: str | None = None,
) -> None:
    """Gives a Flax model PyTorch's weights, in place. Files need no PyTorch, and no code from them is run.

    The model's name for a tensor is its attribute path joined by dots, with PyTorch's last part, such as
    "layer1.0.bn1.running_mean". Each layer's kind says how its weights are laid out. A live module gives the weights
    that it computes in evaluation, and a file's weight norm and spectral norm are folded. Variables keep their
    dtypes, and may be shapes only, as after `nnx.eval_shape`.

    Args:
        model: Made of `jaxvae.nn` layers, Flax's own, or both.
        source: A torch module, a mapping of tensors or arrays, a file, a folder or a Hub id.
        rename: From the source's name, less any prefix and wrappers, to the model's; or to None to leave a tensor out.
        convert: `convert(name, array)` gives the array to use for each of the model's names. For a known kind of layer
            that is in PyTorch's layout; for any other variable, in the variable's own.
        prefix: Takes only the tensors whose names begin so.
        mesh: Puts a copy of the weights on each of its devices, or splits one that was already split over it. By
            default each goes where the model's old value lies.
        revision, subfolder, variant, filename: Where the file lies, as for `jaxvae.load`.

    Raises:
        FileNotFoundError: Nothing is there.
        CheckpointError: A `ValueError`. It lists every missing, unused and misshapen tensor. The model is unchanged.
    """
    _check_model("load_state_dict", model)
    check_mesh(mesh)
    opened = open_source(source, revision=revision, subfolder=subfolder, variant=variant, filename=filename)
    fill(model, matched(model, opened, rename=rename, convert=convert, prefix=prefix), mesh)


def state_dict(
    model: nnx.Module, *, like: Any = None, rename: Rename | None = None, prefix: str | None = None
) -> dict[str, np.ndarray]:
    """A Flax model's weights with PyTorch's names and layouts, as NumPy arrays that `torch.from_numpy` takes.

    bfloat16 is widened to float32, since PyTorch does not take it from NumPy.

    Args:
        model: Any model that `load_state_dict` takes.
        like: A source that `load_state_dict` takes. The result then has exactly its names and shapes, with weight norm
            and fused projections as it has them. Tensors that are left out keep its values.
        rename, prefix: Those with which `load_state_dict` loads `like`.
    """
    _check_model("state_dict", model)
    if like is None and (rename is not None or prefix is not None):
        raise ValueError("rename= and prefix= lead from a source's names to the model's. Give that source as like=.")
    own = dict(export(model))
    values = (
        as_multihead_attention(own, model)
        if like is None
        else rewritten(model, open_source(like), rename, None, prefix).undo(own)
    )
    return {
        name: np.array(value, np.float32 if value.dtype == jnp.bfloat16 else None, order="C")
        for name, value in values.items()
    }


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nnx.Module):
        raise ValueError(f"{function} takes a Flax nnx.Module first, but got a {type(model).__name__}.")
