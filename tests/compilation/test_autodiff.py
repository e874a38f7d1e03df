"""A kernel with a backward pass of its own, under every transformation of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxvae.compilation.autodiff import opaque, with_gradient_of


def plain(x, weight):
    return jnp.exp(x * weight), jnp.sin(x)


def kernel(x, weight):
    """JAX cannot differentiate it, and it writes into a mutable array, as the Hopper kernels do."""
    y = jax.new_ref(x)
    y[...] *= weight
    return jax.lax.stop_gradient((jnp.exp(jax.freeze(y)), jnp.sin(x)))


class Backward:
    modules = ()

    def __init__(self):
        self.asked = []

    def residuals(self, results):
        return results[0]

    def is_usable(self):
        return True

    def __call__(self, args, y, cotangents, wanted):
        (x, weight), (of_y, of_sine) = args, cotangents
        self.asked.append((wanted, of_sine is not None))
        return jax.lax.stop_gradient((of_y * y * weight, (of_y * y * x).sum(0) if wanted[1] else None))


def grad(loss):
    return jax.grad(loss, (0, 1))


def mapped(fn):
    return lambda x, weight: jax.vmap(fn, (1, None))(jnp.stack([x, -x], 1), weight)


def on_two_devices(loss):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "samples")
    each = jax.shard_map(
        lambda *args: loss(*args)[None], mesh=mesh, in_specs=(jax.P("samples"), jax.P()), out_specs=jax.P("samples")
    )
    return lambda *args: each(*args).sum()


def in_a_loop(loss):
    return lambda x, weight: jax.lax.fori_loop(0, 2, lambda _, total: total + loss(x * total / 9, weight), 1.0)


TRANSFORMS = {
    "none": lambda loss: loss,
    "grad": grad,
    "mesh": lambda loss: grad(on_two_devices(loss)),
    "vmap of grad": lambda loss: mapped(grad(loss)),
    "grad of vmap": lambda loss: grad(lambda *args: mapped(loss)(*args).sum()),
    "remat in a loop": lambda loss: grad(in_a_loop(jax.checkpoint(loss))),
    "forward": lambda loss: jax.jacfwd(loss, (0, 1)),
    "forward over reverse": lambda loss: jax.hessian(loss, (0, 1)),
    "forward over forward": lambda loss: jax.jacfwd(jax.jacfwd(loss)),
    "reverse over forward": lambda loss: grad(lambda *args: jax.jvp(loss, args, args)[1]),
    "reverse over reverse": lambda loss: grad(lambda *args: jnp.square(jax.grad(loss)(*args)).sum()),
}
X, WEIGHT = np.linspace(-1, 0.5, 6, dtype=np.float32).reshape(2, 3), np.float32([0.3, -0.7, 0.5])


def by_kernels(backward):
    return lambda *args: with_gradient_of(plain, opaque(kernel), *args, backward=backward)


def loss_of(fn):
    return lambda x, weight: jnp.square(fn(x, weight)[0]).mean()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_are_the_references(name):
    backward = Backward()
    actual, expected = (jax.jit(TRANSFORMS[name](loss_of(fn)))(X, WEIGHT) for fn in (by_kernels(backward), plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7), actual, expected)
    assert bool(backward.asked) == (name not in ("none", "forward", "forward over forward"))


def test_the_backward_pass_is_told_what_it_can_spare():
    backward = Backward()
    jax.eval_shape(jax.grad(loss_of(by_kernels(backward))), X, WEIGHT)
    assert backward.asked == [((True, False), False)]
