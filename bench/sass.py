"""Finds the inner loops in a kernel's machine code, and counts what they do."""

import re
from collections.abc import Iterator
from typing import NamedTuple

TILE = 128  # Counts for tcgen05 are for so many queries by so many keys.
MUFU_CYCLES = 8  # For one warp's instruction.


class Loop(NamedTuple):
    instructions: int
    tensor_cycles: int
    spill_accesses: int


class Tcgen05(NamedTuple):
    """One tile of a Blackwell kernel, where one warp issues the matmuls and others do the softmax."""

    matmuls: int
    tensor_cycles: int
    softmax_instructions: int
    mufu_cycles: int
    spill_accesses: int  # In one trip of the softmax loop, or of the matmuls' if that has more.


def _inner_loops(sass: str, holding: str) -> Iterator[slice]:
    """The innermost loops that hold such an instruction. A loop ends in a jump back to a label."""
    last_end = 0
    for jump in re.finditer(r"BRA[^`\n]*`\((\.L_\w+)\)", sass):
        start = sass.find(f"{jump[1]}:", last_end, jump.start())
        body = sass[start : jump.end()] if start >= 0 else ""
        # The slow paths of barrier waits lie past the kernel's end, and jump back into it.
        if "EXIT" not in body and re.search(holding, body):
            last_end = jump.end()
            yield slice(start, last_end)


def _instructions(code: str) -> int:
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", code))


def _spill_accesses(code: str) -> int:
    return len(re.findall(r"\b(?:LDL|STL)\b", code))


def loops(sass: str) -> list[Loop]:
    """Those that multiply with wgmma or mma."""

    def count(body: str) -> Loop:
        # An m64nNk16 wgmma keeps the tensor cores for N / 2 cycles, and an m16n8k16 mma keeps an A100's for 8.
        cycles = sum(int(n) // 2 for n in re.findall(r"HGMMA\.64x(\d+)", body)) + 8 * body.count("HMMA.16816")
        return Loop(instructions=_instructions(body), tensor_cycles=cycles, spill_accesses=_spill_accesses(body))

    return [count(sass[span]) for span in _inner_loops(sass, r"HGMMA\.64x|HMMA\.16816")]


class _Mma(NamedTuple):
    """A 128 by N by 16 step of a tcgen05 matmul, which keeps the tensor cores for N / 2 cycles."""

    n: int
    is_over_features: bool  # As S and dP are. The other matmuls sum over tokens, and so transpose an operand.
    is_first: bool  # It overwrites its accumulator.


def _mmas(sass: str, loop: slice) -> Iterator[_Mma]:
    """The shape is in a descriptor, a constant that was last moved into the register that `idesc` names."""
    for mma in re.compile(r"UTCHMMA.*idesc\[(UR\d+)\], (\S+)").finditer(sass, loop.start, loop.stop):
        descriptor = int(re.findall(rf"UMOV {mma[1]}, (0x\w+)", sass[: mma.start()])[-1], 16)
        n, transposes = 8 * (descriptor >> 17 & 0x3F), descriptor >> 15 & 0b11
        # A narrow one sums the weights of each row.
        yield _Mma(n=n, is_over_features=not transposes and n >= 32, is_first=mma[2] == "!UPT")


def _exponentials(code: str) -> int:
    """Those of each thread. A polynomial one ends by shifting its whole part into the exponent, at bit 23."""
    count = code.count("MUFU.EX2") + len(re.findall(r"\b(?:SHF\.L|SHL|LEA|IMAD)\S* .*, (?:0x17|0x800000)\b", code))
    return count // 16 * 16  # Without the few that rescale a row.


def tcgen05(sass: str, *, is_backward: bool) -> Tcgen05 | None:
    """The counts of the leanest softmax loop, scaled to one tile however the kernel divides or unrolls its tiles."""
    issuing = next(_inner_loops(sass, "UTCHMMA"), None)
    bodies = [sass[span] for span in _inner_loops(sass, r"(?s)\A(?=.*LDTM)(?=.*MUFU\.EX2)")]
    if not (issuing and (softmaxes := [body for body in bodies if _exponentials(body)])):
        return None
    mmas = list(_mmas(sass, issuing))
    for_each_tile = 2 if is_backward else 1  # Matmuls over features: S, and going backward dP.
    tiles = sum(mma.n for mma in mmas if mma.is_over_features and mma.is_first) / for_each_tile / TILE
    cycles = sum(mma.n // 2 for mma in mmas)
    cycles_of_the_scores = sum(mma.n // 2 for mma in mmas if mma.is_over_features) / for_each_tile

    softmax = min(softmaxes, key=lambda body: _instructions(body) / _exponentials(body))
    trips = TILE / _exponentials(softmax)  # A warpgroup has a thread for each row.
    return Tcgen05(
        matmuls=round(cycles / cycles_of_the_scores),
        tensor_cycles=round(cycles / tiles),
        softmax_instructions=round(trips * _instructions(softmax)),
        mufu_cycles=round(trips * MUFU_CYCLES * softmax.count("MUFU")),
        spill_accesses=max(map(_spill_accesses, [*softmaxes, sass[issuing]])),
    )
