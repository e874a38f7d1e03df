"""Counts the bytes that devices send each other, from the text of a compiled program."""

import math
import re
from collections import Counter
from dataclasses import dataclass

import jax

# What one device receives, in multiples of its operand, in a group of n. An all-reduce is a scatter, then a gather.
_RECEIVED = {
    "all-gather": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: (n - 1) / n,
    "collective-broadcast": lambda n: min(n - 1, 1),
}
_EXCHANGE = re.compile(r" (?:[a-z-]*(?:all-|collective-|reduce-scatter)[a-z-]*|send|recv)\(")
"""Matches, loosely, whatever may move data between devices. Each match must be counted, so none is missed."""
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _names(self.arguments)

    def called(self, *keys: str) -> list[str]:
        """Returns the computations that the attributes `keys` name."""
        values = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|%[\w.-]+)", self.attributes)
        return _names(" ".join(values))


_Computation = dict[str, _Instruction]


def exchanged_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the bytes that the busiest device receives from the others in one run of a compiled program.

    A collective inside a loop counts once per trip, and of a conditional's branches the dearest counts. Gathers and
    reductions are charged what a ring algorithm moves.

    Args:
        compiled: Any compiled program, such as `jax.jit(f).lower(x).compile()` gives.

    Raises:
        ValueError: If a loop that holds a collective has no fixed number of trips, or if the program's text has an
            exchange in a form that is not known here.
    """
    return count_text(compiled.as_text() or "")


def count_text(text: str) -> int:
    """Returns `exchanged_bytes` for a program in XLA's text form."""
    computations, entry = _parse(text)
    partitions = re.search(r"num_partitions=(\d+)", text)
    devices = int(partitions[1]) if partitions else 1
    counted: set[tuple[str, str]] = set()

    def received(name: str) -> Counter[int]:
        total: Counter[int] = Counter()
        for result, instruction in computations[name].items():
            if instruction.opcode == "while":
                if body := received(*instruction.called("body")):
                    trips = _trips(instruction, computations[name], computations[instruction.called("condition")[0]])
                    total += Counter({device: size * trips for device, size in body.items()})
            elif instruction.opcode == "conditional":
                dearest: Counter[int] = Counter()
                for branch in instruction.called("branch_computations", "true_computation", "false_computation"):
                    dearest |= received(branch)
                total += dearest
            elif instruction.opcode in ("call", "fusion", "async-start"):
                total += received(*instruction.called("to_apply", "calls"))
            elif _EXCHANGE.match(f" {instruction.opcode}("):
                total += _collective(instruction, computations[name], devices)
                counted.add((name, result))
        return total

    busiest = max(received(entry).values(), default=0)
    written = sum(bool(_EXCHANGE.search(line.partition("metadata=")[0])) for line in text.splitlines())
    if len(counted) != written:
        raise _unreadable(f"it has {written} exchanges, of which {len(counted)} could be read and reached")
    return busiest


def _unreadable(reason: str) -> ValueError:
    return ValueError(f"the exchanges of this program, from JAX {jax.__version__}, cannot be counted: {reason}")


def _parse(text: str) -> tuple[dict[str, _Computation], str]:
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    entry = None
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            current[match[1]] = _Instruction(match[2], match[3], match[4], match[5] or "")
        elif match := _COMPUTATION.match(line):
            current = computations[match[2]] = {}
            entry = match[2] if match[1] else entry
    if entry is None:
        raise ValueError("this back end does not show its compiled programs, so their exchanges cannot be counted")
    return computations, entry


def _collective(instruction: _Instruction, computation: _Computation, devices: int) -> Counter[int]:
    """Returns the bytes that each device receives through one exchange. One in two parts counts at its start."""
    if instruction.opcode.endswith("-done"):
        return Counter()
    kind = instruction.opcode.removesuffix("-start")
    if kind != "collective-permute" and kind not in _RECEIVED:
        raise _unreadable(f"it is not known what {kind} moves")
    if not instruction.operands or not set(instruction.operands) <= set(computation):
        raise _unreadable(f"the operands of {kind}({instruction.arguments}) were not found")
    size = sum(_bytes(computation[name].shape) for name in instruction.operands)
    if kind in _RECEIVED:
        group = _group(instruction, devices)
        return Counter(dict.fromkeys(range(max(devices, group)), round(size * _RECEIVED[kind](group))))
    pairs = re.search(r"source_target_pairs=\{((?:\{\d+,\d+\},?)*)\}", instruction.attributes)
    if pairs is None:
        raise _unreadable(f"no pairs of devices were found in {instruction.attributes[:200]!r}")
    sent = re.findall(r"(\d+),(\d+)", pairs[1])
    return Counter({int(target): size for source, target in sent if source != target})


def _group(instruction: _Instruction, devices: int) -> int:
    """Returns how many devices take part together. XLA writes the groups in one of three ways, or as `{}` for all."""
    groups = instruction.attributes.partition("replica_groups=")[2]
    if match := re.match(r"\{\{([\d,]+)\}", groups):  # {{0,1},{2,3}}
        return match[1].count(",") + 1
    if match := re.match(r"\[\d+,(\d+)\]<=", groups):  # [2,4]<=[8]
        return int(match[1])
    if match := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):  # mesh['a'=2,'b'=4] {'b'}, or a part: {'b':(1)2}
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", match[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", match[2]))
    if devices > 1 and groups.startswith("{}"):
        return devices
    raise _unreadable(f"no groups of devices were found in {instruction.attributes[:200]!r}")


def _trips(loop: _Instruction, caller: _Computation, condition: _Computation) -> int:
    """Returns a loop's trips. XLA states them, except for a TPU, where they follow from `counter < constant`."""
    if match := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(match[1])
    test = list(condition.values())[-1]
    if test.opcode == "compare" and "direction=LT" in test.attributes:
        counter, limit = (_source(condition, name) for name in test.operands)
        index, carry = re.search(r"index=(\d+)", counter.attributes), caller[loop.operands[0]]
        if index and limit.opcode == "constant" and carry.opcode == "tuple":
            start = _source(caller, carry.operands[int(index[1])])
            if start.opcode == "constant":
                return int(limit.arguments) - int(start.arguments)
    raise ValueError("the program exchanges data in a loop with no fixed number of trips, so there is no fixed total")


def _source(computation: _Computation, name: str) -> _Instruction:
    while computation[name].opcode == "copy":
        (name,) = computation[name].operands
    return computation[name]


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    if not arrays:
        raise _unreadable(f"{shape!r} is not the shape of an array")
    return sum(int(bits or 8) * math.prod(int(n) for n in sizes.split(",") if n) // 8 for bits, sizes in arrays)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)
