"""The opcodes of pickle protocols 2 to 5, and how their arguments are laid out."""

import struct
from typing import Any

from exporter.errors import Unreadable
from exporter.formats.torch import limits
from exporter.formats.torch.archive import Window

PROTO, FRAME, STOP = b"\x80\x95."
MARK, POP, POP_MARK = b"(01"
BINPUT, LONG_BINPUT, MEMOIZE, BINGET, LONG_BINGET = b"qr\x94hj"
NONE, NEWTRUE, NEWFALSE = b"N\x88\x89"
BININT1, BININT2, BININT, LONG1, LONG4, BINFLOAT = b"KMJ\x8a\x8bG"
SHORT_BINUNICODE, BINUNICODE, BINUNICODE8 = b"\x8cX\x8d"
SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8 = b"CB\x8e\x96"
EMPTY_LIST, APPEND, APPENDS = b"]ae"
EMPTY_DICT, SETITEM, SETITEMS = b"}su"
EMPTY_TUPLE, TUPLE1, TUPLE2, TUPLE3, TUPLE = b")\x85\x86\x87t"
EMPTY_SET, ADDITEMS, FROZENSET = b"\x8f\x90\x91"
GLOBAL, STACK_GLOBAL, REDUCE, NEWOBJ, NEWOBJ_EX, BUILD, BINPERSID = b"c\x93R\x81\x92bQ"

U8, U16, U32, U64, I32, F64 = map(struct.Struct, ("<B", "<H", "<I", "<Q", "<i", ">d"))

CONSTANTS = {NEWTRUE: True, NEWFALSE: False, EMPTY_TUPLE: ()}
NUMBERS = {BININT1: U8, BININT2: U16, BININT: I32, BINFLOAT: F64}
GETS = {BINGET: U8, LONG_BINGET: U32}
PUTS = {BINPUT: U8, LONG_BINPUT: U32}
# The argument of these is the size of a payload that follows it.
TEXTS = {SHORT_BINUNICODE: U8, BINUNICODE: U32, BINUNICODE8: U64}
BYTES = {SHORT_BINBYTES: U8, BINBYTES: U32, BINBYTES8: U64, BYTEARRAY8: U64}
LONGS = {LONG1: U8, LONG4: U32}
SIZED = TEXTS | BYTES | LONGS

_ARGUMENTS = NUMBERS | GETS | PUTS | SIZED | {PROTO: U8, FRAME: U64}
_LONGEST = 1 + U64.size


def decode(window: Window, offset: int) -> tuple[int, Any, int]:
    """The opcode at `offset`, its argument, and the offset after it and any payload."""
    window.require(offset + 1)
    at = window.cover(offset, _LONGEST)
    opcode = window.data[at]
    layout = _ARGUMENTS.get(opcode)
    if layout is None:
        return _decode_global(window, offset) if opcode == GLOBAL else (opcode, None, offset + 1)
    end = offset + 1 + layout.size
    window.require(end)
    (argument,) = layout.unpack_from(window.data, at + 1)
    if opcode in SIZED:
        end += argument
        window.require(end)
    return opcode, argument, end


def _decode_global(window: Window, offset: int) -> tuple[int, str, int]:
    at = window.cover(offset, limits.NAME_BYTES)
    lines = window.data[at + 1 : at + limits.NAME_BYTES].split(b"\n", 2)
    if len(lines) < 3:
        raise Unreadable(f"the class name at byte {offset:,} has no end")
    name = b".".join(lines[:2])
    return GLOBAL, name.decode(errors="replace"), offset + len(name) + 2
