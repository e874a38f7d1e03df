"""Video clips made from the public-domain and CC0 pictures that ship inside scikit-image. Nothing is downloaded."""

import jax
import jax.numpy as jnp
import numpy as np
import skimage

TRAINING = (
    "astronaut",
    "brick",
    "camera",
    "cell",
    "grass",
    "gravel",
    "horse",
    "hubble_deep_field",
    "retina",
    "text",
)
HELD_OUT = ("chelsea", "coffee", "rocket")

_SIDE = 512
_CANDIDATES = 2
_DRAWS = {"astronaut": 7, "camera": 4}  # everyday scenes count for more


def picture(name: str) -> np.ndarray:
    """One of scikit-image's pictures: (height, width, 3) in [-1, 1]."""
    image = skimage.img_as_float32(getattr(skimage.data, name)())
    return 2 * (image if image.ndim == 3 else skimage.color.gray2rgb(image)) - 1


def held_out_clip(name: str, frames: int = 25, height: int = 192, width: int = 256) -> np.ndarray:
    """A window crossing the picture's middle, one pixel down and three right a frame: (frames, height, width, 3)."""
    image = picture(name)
    top, left = (len(image) - height - (frames - 1)) // 2, (image.shape[1] - width - 3 * (frames - 1)) // 2
    return np.stack([image[top + t :, left + 3 * t :][:height, :width] for t in range(frames)])


def training_pictures() -> np.ndarray:
    """The training pictures, cropped or mirrored to one size: (count, side, side, 3)."""

    def square(image: np.ndarray) -> np.ndarray:
        top, left = (max(size - _SIDE, 0) // 2 for size in image.shape[:2])
        image = image[top : top + _SIDE, left : left + _SIDE]
        return np.pad(image, ((0, _SIDE - len(image)), (0, _SIDE - image.shape[1]), (0, 0)), "symmetric")

    return np.stack([square(picture(name)) for name in TRAINING])


def random_clip(key: jax.Array, pictures: jax.Array, frames: int, size: int) -> jax.Array:
    """A clip (frames, size, size, 3), made on the device from `training_pictures()`.

    Much of a picture is flat and teaches little, so this is the most detailed of a few draws.
    """
    keys = jax.random.split(key, _CANDIDATES)
    stills = jax.vmap(lambda key: _draw(key, pictures, 1, size)[0])(keys)
    detail = sum(jnp.abs(jnp.diff(stills, axis=axis)).mean((1, 2, 3)) for axis in (1, 2))
    return _draw(keys[jnp.argmax(detail)], pictures, frames, size)


def _draw(key: jax.Array, pictures: jax.Array, frames: int, size: int) -> jax.Array:
    """A clip from a camera with a random place, angle, scale, pan and zoom.

    Ten pictures hold few colours. So one gives the detail, in colours mixed at random, and the shapes of a second,
    magnified, decide where that is tinted.
    """
    keys = iter(jax.random.split(key, 3))
    u = jax.random.uniform(next(keys), (18,), minval=-1)
    mixes = jax.random.normal(next(keys), (3, 3, 3))
    draws = np.repeat(np.arange(len(TRAINING)), [_DRAWS.get(name, 1) for name in TRAINING])
    first, second = jax.random.choice(next(keys), draws, (2,))

    time, rows, columns = jnp.meshgrid(*(jnp.arange(n) - (n - 1) / 2 for n in (frames, size, size)), indexing="ij")
    speed = 5 * jnp.sqrt(jnp.abs(u[0]))  # pixels a frame, at most
    rows, columns = rows + speed * u[1] * time, columns + speed * u[2] * time
    angle, scale = jnp.pi * u[3], 2 ** (0.7 * u[4] - 0.2 + 0.01 * u[5] * time)
    y = scale * (jnp.cos(angle) * rows - jnp.sin(angle) * columns)
    x = scale * (jnp.sin(angle) * rows + jnp.cos(angle) * columns)

    detail = _sample(pictures, first, y + _SIDE * u[6], x + _SIDE * u[7])
    shapes = _sample(pictures, second, y / 3 + _SIDE * u[8], x / 3 + _SIDE * u[9])[..., :1]
    middle = _sample(pictures, second, _SIDE * u[8:9], _SIDE * u[9:10])[0, 0]
    detail = jnp.where(u[10] > -0.7, detail, -detail) @ (jnp.eye(3) + 0.15 * mixes[0]) * (0.8 + 0.3 * u[11])
    sharpness, colour = 2 ** (2.5 + 2.5 * u[15]), (0.4 + 0.25 * mixes[1, 0]).reshape(1, 1, 1, 3)
    tint = jnp.tanh(sharpness * (shapes - middle)) * u[12] * colour
    offset = 0.25 * u[13] + 0.3 * jnp.abs(u[14]) * mixes[2, 0]
    return jnp.clip(detail + tint + offset.reshape(1, 1, 1, 3), -1, 1)


def _sample(pictures: jax.Array, index: jax.Array, y: jax.Array, x: jax.Array) -> jax.Array:
    """One picture's colours at fractional positions, mirrored beyond its edges."""
    y, x = (_SIDE - 1 - jnp.abs(p % (2 * (_SIDE - 1)) - (_SIDE - 1)) for p in (y, x))
    top, left = (jnp.minimum(p.astype(int), _SIDE - 2) for p in (y, x))
    down, right = (y - top.astype(y.dtype))[..., None], (x - left.astype(x.dtype))[..., None]
    upper, lower = (
        (1 - right) * pictures[index, row, left] + right * pictures[index, row, left + 1] for row in (top, top + 1)
    )
    return (1 - down) * upper + down * lower
