"""Runs a model that a `Spec` describes: cuts a call into steps or tiles, compiles them once, and drives them."""
