"""Evaluates a pickle without running it.

The standard library's `pickletools` splits the stream into instructions, and a small stack machine follows those that
build plain data. Nothing is imported, and nothing that the file names is called: a name is only a key into the
caller's table of builders. `pickle.Unpickler` with a restricted `find_class` would not do, because a file can still
make it set attributes on the allowed functions, or allocate gigabytes for its memo.
"""

import dataclasses
import io
import pickletools
from collections.abc import Callable
from typing import Any

MAX_INSTRUCTIONS = 2_000_000  # a tensor takes about 30

_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Malformed(Exception):
    """The pickle is cut short or makes no sense."""


@dataclasses.dataclass(frozen=True)
class Name:
    """A class or function that the pickle mentions, as in "collections.OrderedDict". It is never looked up."""

    dotted: str


class Skipped(dict[str, Any]):
    """Stands for an object that is never built, such as a training run's arguments.

    It keeps the items that the pickle gives it, since weights may lie in any subclass of `dict`.
    """

    def __init__(self, name: Name) -> None:
        self.name = name.dotted


def evaluate(stream: io.BytesIO, call: Callable[[Name, tuple], Any], refer: Callable[[Any], Any]) -> Any:
    """Returns the value of the pickle at the stream's position, and leaves the stream just after it.

    Args:
        stream: The bytes. Lengths in them cannot make it allocate more than it holds.
        call: Gives the value of "call this name with these arguments", or raises.
        refer: Gives the value of a persistent id, which is how PyTorch refers to a storage.

    Returns:
        Dictionaries, which keep only their string keys; lists, also for sets; tuples; scalars; `Name`s; and whatever
        `call` and `refer` gave.
    """
    machine = _Machine(call, refer)
    instructions = pickletools.genops(stream)
    for _ in range(MAX_INSTRUCTIONS):
        try:
            opcode, argument, _position = next(instructions)
        except (ValueError, OverflowError) as error:
            raise Malformed("its pickle cannot be parsed") from error
        try:
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.step(opcode.name, argument)
        except LookupError as error:
            raise Malformed(f"{opcode.name} in its pickle refers to nothing") from error
    raise Malformed(f"its pickle is over the limit of {MAX_INSTRUCTIONS:,} instructions")


class _Machine:
    """The stack and memo of one pickle."""

    def __init__(self, call: Callable[[Name, tuple], Any], refer: Callable[[Any], Any]) -> None:
        self.call, self.refer = call, refer
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "POP" | "BUILD":  # BUILD would set attributes, such as a state dict's `_metadata`
                self.stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "APPEND":
                self._extend(self._take(1))
            case "APPENDS" | "ADDITEMS":
                self._extend(self._take_marked())
            case "SETITEM":
                self._update(self._take(2))
            case "SETITEMS":
                self._update(self._take_marked())
            case _:
                self.stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _TUPLE_SIZES:
            return tuple(self._take(_TUPLE_SIZES[opcode]))
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "TUPLE" | "FROZENSET":
                return tuple(self._take_marked())
            case "GLOBAL":
                return Name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                module, name = self._take(2)
                if not (isinstance(module, str) and isinstance(name, str)):
                    raise Malformed("its pickle has a name that is not text")
                return Name(f"{module[:200]}.{name[:200]}")
            case "EXT1" | "EXT2" | "EXT4":
                return Name(f"copyreg extension {argument}")
            case "BINPERSID":
                return self.refer(self.stack.pop())
            case "REDUCE" | "NEWOBJ":
                return self._call(*self._take(2))
            case "NEWOBJ_EX":
                return self._call(*self._take(3)[:2])
            case "INST":
                return self._call(Name(argument.replace(" ", ".")), tuple(self._take_marked()))
            case "OBJ":
                items = self._take_marked()
                return self._call(items[0], tuple(items[1:]))
        raise Malformed(f"its pickle uses the instruction {opcode}, which torch.save does not write")

    def _call(self, name: Any, arguments: Any) -> Any:
        if isinstance(name, Skipped):  # A class method, for one, is pickled as the result of `getattr`.
            return Skipped(Name(name.name))
        if not (isinstance(name, Name) and isinstance(arguments, tuple)):
            raise Malformed("its pickle calls something that has no name")
        return self.call(name, arguments)

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _take_marked(self) -> list[Any]:
        return self._take(len(self.stack) - self.marks.pop())

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, list):
            target.extend(items)
        elif not isinstance(target, Skipped):
            raise Malformed("its pickle appends to something that is not a list")

    def _update(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if len(items) % 2 or not isinstance(target, dict):
            raise Malformed("its pickle has a broken dictionary")
        # Only strings name tensors, and hashing anything else can be made to take for ever.
        pairs = zip(items[::2], items[1::2], strict=True)
        target.update((key, value) for key, value in pairs if isinstance(key, str))
