"""Constant data as a line of assembly. Its type comes from the instruction that reads it."""

import re
from typing import NamedTuple

import numpy as np

_INTEGERS = {1: ".byte", 2: ".short", 4: ".long", 8: ".quad"}
_FLOATS = {4: ".float", 8: ".double", 10: ".tfloat"}
_SUFFIXES = {"b": 1, "w": 2, "l": 4, "d": 4, "q": 8}
_REGISTERS = (
    (re.compile(r"%r(?:[a-z]{2}|\d+)\b"), 8),
    (re.compile(r"%(?:e[a-z]{2}|r\d+d)\b"), 4),
    (re.compile(r"%(?:[a-d]x|[sd]i|[sb]p|r\d+w)\b"), 2),
    (re.compile(r"%(?:[a-d][lh]|[sd]il|[sb]pl|r\d+b)\b"), 1),
)
_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", '"': r"\"", "\\": r"\\"}
_TEXT = re.compile(r"[^\x00-\x06\x0e-\x1a\x1c-\x1f\x7f\udc80-\udcff]*")


class Access(NamedTuple):
    """What an instruction reads: `values` of `width` bytes."""

    width: int
    values: int = 1
    is_float: bool = False


def access_of(instruction: str) -> Access | None:
    """What an instruction reads through its memory operand. None if it only takes the address."""
    mnemonic, _, operands = instruction.partition(" ")
    operands = re.sub(r"\(.*?\)", "", operands)
    if mnemonic == "lea":
        return None
    if mnemonic.startswith("fi"):
        return Access(8 if mnemonic.endswith("ll") else 4 if mnemonic.endswith("l") else 2)
    if mnemonic.startswith("f"):
        width = {"s": 4, "l": 8, "t": 10}.get(mnemonic[-1])
        return Access(width, 1, True) if width else Access(2)
    if "mm" in operands or mnemonic.startswith(("cvt", "vcvt")):
        size = 64 if "%zmm" in operands else 32 if "%ymm" in operands else 16
        return _vector_access(mnemonic.removeprefix("v"), size, "{1to" in operands)
    if widened := re.fullmatch("mov[sz]([bwl])[wlq]", mnemonic):
        return Access(_SUFFIXES[widened[1]])
    sizes = (size for register, size in _REGISTERS if register.search(operands))
    return Access(next(sizes, _SUFFIXES.get(mnemonic[-1], 8)))


def _vector_access(mnemonic: str, size: int, broadcast: bool) -> Access:
    if converted := re.fullmatch(r"cvtt?(\w\w)2(\w+)", mnemonic):
        source, target = converted.groups()
        if source == "si":
            return Access(8 if target.endswith("q") else 4)
        if source in ("ps", "dq") and target == "pd":
            size //= 2
        mnemonic = "paddd" if source == "dq" else f"mov{source}"
    if part := re.fullmatch(r"(?:broadcast|insert)[fi](?:128|32x4|64x2)", mnemonic):
        return Access(8, 2, "f" in part[0])
    if one := re.fullmatch("(?:mov|pinsr|pbroadcast)([bwdq])", mnemonic):
        return Access(_SUFFIXES[one[1]])
    if widened := re.fullmatch("pmov[sz]x([bwd])([wdq])", mnemonic):
        return Access(_SUFFIXES[widened[1]], size // _SUFFIXES[widened[2]])
    if mnemonic.startswith("p") or not re.search("[sp][sd]$|ddup", mnemonic):
        width = 4 if mnemonic == "pand" else _SUFFIXES.get(mnemonic[-1], 4)
        return Access(width, 1 if broadcast else size // width)
    width = 4 if mnemonic.endswith("s") else 8
    if re.fullmatch("mov[lh]p[sd]", mnemonic) or (mnemonic == "movddup" and size == 16):
        size = 8
    elif broadcast or re.search("s[sd]$|insertps", mnemonic):
        size = width
    return Access(width, size // width, not mnemonic.startswith(("and", "or", "xor")))


def numbers(content: bytes, access: Access | None = None) -> str:
    """A directive and its values, such as `.double 2.54` or `.long 0x7,0x13`."""
    width = access.width if access else 4
    step = 16 if width == 10 and len(content) > 10 else width
    if not content or len(content) % step:
        return numbers(content or b"\0", Access(1))
    values = [content[at : at + width] for at in range(0, len(content), step)]
    if access and access.is_float:
        decimals = [_decimal(value) for value in values]
        if all(decimals):
            return f"{_FLOATS[width]} {','.join(decimals)}"
    if width not in _INTEGERS:
        return numbers(content, Access(2))
    return f"{_INTEGERS[width]} " + ",".join(hex(int.from_bytes(v, "little")) for v in values)


def _decimal(value: bytes) -> str:
    """The shortest decimal that reads back exactly. None does for a NaN, which is often a mask."""
    kind = np.dtype({4: "<f4", 8: "<f8", 10: "=g"}[len(value)])
    if len(value) == 10 and np.finfo(kind).nmant != 63:  # this machine has no such type
        return ""
    number = np.frombuffer(value.ljust(kind.itemsize, b"\0"), kind)[0]
    if np.isnan(number):
        return ""
    if number == 0 or -4 <= np.log10(abs(number)) < 16:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="-")


def is_text(content: bytes) -> bool:
    return _TEXT.fullmatch(content.decode(errors="surrogateescape")) is not None


def string(content: bytes) -> str:
    """A `.string` directive. What cannot be seen is in octal, which means the same in C."""

    def shown(character: str) -> str:
        if character in _ESCAPES or character.isprintable():
            return _ESCAPES.get(character, character)
        return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))

    return '.string "' + "".join(map(shown, content.decode(errors="surrogateescape"))) + '"'
