"""Attention on one device. Internal: layers reach it through `jaxvae.nn`."""
