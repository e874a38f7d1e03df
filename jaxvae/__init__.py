"""Video autoencoders in JAX and Flax."""
