"""Compiles and caches programs. This is the only package that uses private names of JAX, Flax or Triton."""
