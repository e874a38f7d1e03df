"""The errors of translation."""


class TranslationError(ValueError):
    """A PyTorch module cannot be translated exactly."""


class Unsupported(Exception):
    """A rule cannot translate this use of its operation. The caller adds where in the module that is."""
