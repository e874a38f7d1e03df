"""A model's configuration, in diffusers' terms."""

from collections.abc import Iterator, Mapping
from typing import Any

LOOK_ALIKES = "_look_alikes"
"""This field names the other families that a model's file fitted equally well. They compute the same as the model."""


class Config(Mapping[str, Any]):
    """A frozen, hashable mapping whose fields can also be read as attributes. Lists become tuples."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {name: _freeze(value) for name, value in fields.items()}
        self._hash = hash(frozenset(self._fields.items()))

    @classmethod
    def complete(
        cls,
        given: Mapping[str, Any],
        class_name: str,
        defaults: Mapping[str, Any],
        fixed: Mapping[str, Any],
        ignored: frozenset[str],
    ) -> "Config":
        """Fills in `defaults`, and refuses what might change the arithmetic without our knowing how.

        `fixed` fields are supported at one value only; `ignored` ones have no effect in diffusers and are dropped,
        as is an unknown field that is None.
        """
        fields = {name: value for name, value in given.items() if not name.startswith("_") and name not in ignored}
        known = defaults.keys() | fixed.keys()
        fields = {name: value for name, value in fields.items() if name in known or value is not None}
        if unknown := sorted(fields.keys() - known):
            raise ValueError(
                f"The config of this {class_name} has fields that jaxvae does not know: "
                f"{ {name: fields[name] for name in unknown} }. They may change the result, so they are not ignored. "
                f"If you know that they do not, set them to None: load(..., config={dict.fromkeys(unknown)})."
            )
        for name, value in fixed.items():
            if _freeze(fields.get(name, value)) != _freeze(value):
                raise ValueError(
                    f"This {class_name} is an unsupported variant: it has {name}={fields[name]!r}, and jaxvae "
                    f"implements only {name}={value!r}."
                )
        look_alikes = {LOOK_ALIKES: given[LOOK_ALIKES]} if given.get(LOOK_ALIKES) else {}
        return cls({"_class_name": class_name, **look_alikes, **defaults, **fixed, **fields})

    def require(self, name: str, holds: bool, supported: str) -> None:
        """Refuses the field `name` unless its value `holds`."""
        if not holds:
            raise ValueError(
                f"This {self['_class_name']} is an unsupported variant: it has {name}={self[name]!r}, and jaxvae "
                f"implements only {supported}."
            )

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_fields"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self._fields,)

    def __repr__(self) -> str:
        return f"Config({self._fields})"


def _freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Config(value)
    return tuple(map(_freeze, value)) if isinstance(value, list | tuple) else value
