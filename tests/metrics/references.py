"""The metrics as scikit-image and PyTorch compute them."""

import functools

import numpy as np
from lpips_nnx.weights import load_lpips_weights
from safetensors.numpy import load_file, save_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

WIDTHS = [64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512]  # 0 is a pooling layer.


def psnr(a, b):
    return peak_signal_noise_ratio(np.float64(a), np.float64(b), data_range=2)


def ssim(a, b):
    wang = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    return structural_similarity(
        np.float64(a) / 2 + 0.5, np.float64(b) / 2 + 0.5, data_range=1, channel_axis=-1, **wang
    )


def save_random_vgg(path):
    random, tensors, position, before = np.random.default_rng(0), {"head.fc.bias": np.zeros(3, np.float32)}, 0, 3
    for width in WIDTHS:
        if width:
            kernel = random.standard_normal((width, before, 3, 3), np.float32)
            tensors[f"features.{position}.weight"] = kernel * (2 / 9 / before) ** 0.5
            tensors[f"features.{position}.bias"] = 0.1 * random.standard_normal(width, np.float32)
        position, before = position + (2 if width else 1), width or before
    save_file(tensors, path)
    return path


@functools.cache
def torch_lpips(vgg):
    """Returns LPIPS as its paper defines it, for two tensors of (frames, height, width, 3)."""
    import torch
    from torch import nn

    layers, before = [], 3
    for width in WIDTHS:
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.ReLU()] if width else [nn.MaxPool2d(2)]
        before = width or before
    network, tensors = nn.Sequential(*layers).requires_grad_(False), load_file(vgg)
    network.load_state_dict({name: torch.from_numpy(tensors[f"features.{name}"]) for name in network.state_dict()})
    heads = [torch.tensor(np.array(head)).reshape(-1, 1, 1) for head in load_lpips_weights().values()]

    def distance(a, b):
        x = (torch.cat([a, b]) / 2 + 0.5 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        x, total = x.movedim(-1, 1), 0
        for start, end, head in zip((0, 4, 9, 16, 23), (4, 9, 16, 23, 30), heads, strict=True):
            x = network[start:end](x)
            first, second = nn.functional.normalize(x).chunk(2)
            total = total + (head * (first - second) ** 2).sum(1).mean((1, 2))
        return total

    return distance
