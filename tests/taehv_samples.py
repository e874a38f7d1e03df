"""What TAEHV's author's code gives for seeded weights and inputs, as kept in `data/taehv.npz`, and how that is made.

His code is no part of this project. To make the file again, put `taehv.py` of github.com/madebyollin/taehv, at commit
1f14a56, in a folder, and run this with PyTorch in the repository's root:

    PYTHONPATH=that/folder python -m tests.taehv_samples
"""

import functools
import json
import math
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxvae.checkpoints import load_state_dict, named_variables
from jaxvae.families import abstract_model

FILE = Path(__file__).parent / "data" / "taehv.npz"
KEPT = 1500
"""Values of each result, at seeded positions."""

# By the author's file name, from which his code takes the architecture: the shapes of the pixels and of the latents.
CASES = {
    "taew2_1": ((2, 13, 24, 32, 3), (2, 4, 3, 4, 16)),
    "taecvx": ((1, 16, 24, 32, 3), (1, 4, 3, 4, 16)),
    "taeltx_2": ((1, 17, 96, 128, 3), (1, 3, 3, 4, 128)),
    "taew2_2_super": ((1, 9, 48, 64, 3), (1, 3, 3, 4, 48)),
    "taeh3": ((2, 39, 48, 64, 3), (2, 12, 3, 4, 24)),
}


def uniform(name, shape):
    """In [-1, 1]. NumPy promises that `RandomState` will always give the same numbers."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(np.float32)


def inputs(case):
    """(pixels, latents), channels-last."""
    pixels, latents = CASES[case]
    return uniform("pixels", pixels), 3 * uniform("latents", latents)


def weights(shapes):
    """They keep activations near 1, and pixels round the middle of the author's [0, 1], clear of the clamp."""
    last = list(shapes)[-1].removesuffix("bias")
    tensors = {}
    for name, shape in shapes.items():
        gain = math.sqrt(3 / math.prod(shape[1:])) if len(shape) > 1 else 0.2
        tensors[name] = uniform(name, shape) * np.float32(gain * (0.1 if name.startswith(last) else 1))
    tensors[f"{last}bias"] += 0.5
    return tensors


def sample(y):
    y = np.asarray(y)
    return y.ravel()[np.random.RandomState(0).permutation(y.size)[:KEPT]]


@functools.cache
def expected():
    with np.load(FILE) as file:
        return dict(file)


def shapes(case):
    """Of the tensors in the author's model, by his names."""
    return json.loads(str(expected()[f"{case}.shapes"]))


def write_checkpoint(case, folder):
    save_file(weights(shapes(case)), folder / f"{case}.safetensors")
    return folder / f"{case}.safetensors"


@functools.cache
def narrow_model(**fields):
    """One of few layers, to compare with itself. It is shared between tests: do not change it."""

    def in_order(name):
        half, number, *rest = name.split(".")
        return half == "decoder", int(number), rest[-1] == "bias"

    sizes = {"blocks_per_stage": 1, "encoder_width": 4, "decoder_widths": [6, 4, 4], "latent_channels": 4}
    factors = {"encoder_time_factors": [2, 2], "decoder_time_factors": [2, 2]}
    vae = abstract_model({"_class_name": "TAEHV", **sizes, **factors, **fields})
    places = named_variables(vae)
    load_state_dict(vae, weights({name: places[name].torch_shape for name in sorted(places, key=in_order)}))
    return vae


def run_the_authors_code(case, folder):
    import taehv
    import torch

    class Blank(taehv.TAEHV):
        """Takes its architecture from the file's name, and nothing from the file."""

        def patch_tgrow_layers(self, state):
            return self.state_dict()

    torch.save({}, folder / f"{case}.pth")
    model = Blank(str(folder / f"{case}.pth")).requires_grad_(False)
    sizes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: torch.tensor(value) for name, value in weights(sizes).items()})
    x, z = (torch.tensor(each).movedim(-1, 2).contiguous() for each in inputs(case))
    mean = model.encode_video((x + 1) / 2, show_progress_bar=False)
    pixels = 2 * model.decode_video(z, show_progress_bar=False) - 1
    assert (mean.shape, pixels.shape) == (z.shape, x.shape)
    results = {"encode": sample(mean.movedim(2, -1)), "decode": sample(pixels.movedim(2, -1))}
    return {f"{case}.{name}": value for name, value in {"shapes": json.dumps(sizes), **results}.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        made = [run_the_authors_code(case, Path(scratch)) for case in CASES]
    np.savez_compressed(FILE, **{name: value for each in made for name, value in each.items()})
