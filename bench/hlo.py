"""Counts what XLA itself runs around the kernels: clearing, padding, rounding, the tile plan."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_ARRAY = re.compile(r"\b(?P<dtype>[a-z]\w*)\[(?P<shape>[\d,]*)\]")
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][-a-z]*)\((?P<operands>[^)]*)\)(?P<attributes>.*)",
    re.M,
)
_NAME = re.compile(r"%([-.\w]+)")
_NO_LAUNCH = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all")
_CONTROL_FLOW = ("while", "conditional", "call")


class Traffic(NamedTuple):
    launches: int
    bytes: int


def _bytes(type_: str) -> int:
    total = 0
    for array in _ARRAY.finditer(type_):
        width = re.search(r"\d+", array["dtype"])  # A `pred` names none, and takes a byte.
        total += math.prod(map(int, re.findall(r"\d+", array["shape"]))) * (int(width[0]) if width else 8) // 8
    return total


def around_kernels(module: str) -> Traffic:
    """Of an optimised module. An operand counts whole, though a launch may read a slice, and a loop counts once."""
    computations = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", module, re.M | re.S))

    def launches(computation: str) -> Iterator[int]:
        sizes = {}
        for instruction in _INSTRUCTION.finditer(computations[computation]):
            sizes[instruction["name"]] = result = _bytes(instruction["type"])
            if instruction["opcode"] in _CONTROL_FLOW:
                for called in _NAME.findall(instruction["attributes"].partition("metadata=")[0]):
                    yield from launches(f"%{called}") if f"%{called}" in computations else ()
            elif instruction["opcode"] not in _NO_LAUNCH and 'target="mosaic_gpu' not in instruction["attributes"]:
                yield result + sum(sizes[name] for name in set(_NAME.findall(instruction["operands"])))

    moved = list(launches("ENTRY"))
    return Traffic(launches=len(moved), bytes=sum(moved))
