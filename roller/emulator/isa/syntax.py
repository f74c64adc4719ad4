"""Splits an instruction's text into its opcode, operands and modifiers."""

import re
from functools import cache
from typing import NamedTuple

from roller.emulator.errors import Fault
from roller.emulator.waves import EXEC, FIRST_AGPR, M0, NULL, TTMP, VCC

TOKEN = re.compile(r"(,?)\s*((?:[^\s,\[(]+|\[[^\]]*\]|\([^)]*\))+)")
REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
ENCODING = re.compile(r"(?:_e32|_e64)?(?:_dpp|_sdwa)?$")
FILES = {"v": ("v", 0), "a": ("v", FIRST_AGPR), "s": ("s", 0), "ttmp": ("s", TTMP)}
NAMED_SCALARS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "m0": (M0, 1),
    "flat_scratch_lo": (102, 1),
    "flat_scratch_hi": (103, 1),
}


class Operand(NamedTuple):
    file: str  # "v", "s", or "constant"; null and off are the constant 0 with no registers
    first: int = NULL
    length: int = 0
    value: int = 0
    real: float | None = None  # an inline floating-point constant; apart from `value`, as 4 == 4.0
    half: int | None = None
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False


def split(text: str) -> tuple[str, list[str], dict[str, str]]:
    opcode, _, rest = text.partition(" ")
    operands: list[str] = []
    modifiers = {}
    for comma, token in TOKEN.findall(rest):
        if comma or not operands:
            operands.append(token)
        else:
            name, _, value = token.partition(":")
            modifiers[name] = value
    return base_opcode(opcode), operands, modifiers


@cache
def base_opcode(opcode: str) -> str:
    return ENCODING.sub("", opcode, count=1)


@cache
def operand(token: str) -> Operand:
    if match := REGISTER.fullmatch(token):
        file, base = FILES[match[1]]
        first, last = int(match[2] or match[3]), int(match[2] or match[4])
        return Operand(file, base + first, last - first + 1, half="lh".index(match[5]) if match[5] else None)
    if token in NAMED_SCALARS:
        return Operand("s", *NAMED_SCALARS[token])
    if token in ("null", "off"):
        return Operand("constant")
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)", token):
        return Operand("constant", value=int(token, 0))
    if re.fullmatch(r"-?\d+\.\d+", token):
        return Operand("constant", real=float(token))
    if match := re.fullmatch(r"-(.+)|neg\((.+)\)", token):
        return operand(match[1] or match[2])._replace(negate=True)
    if match := re.fullmatch(r"\|(.+)\||abs\((.+)\)", token):
        return operand(match[1] or match[2])._replace(absolute=True)
    if match := re.fullmatch(r"(sext|lit|lit64)\((.+)\)", token):
        return operand(match[2])._replace(sign_extend=match[1] == "sext")
    raise Fault(f"the emulator does not know the operand {token}")
