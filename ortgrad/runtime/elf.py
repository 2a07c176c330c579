"""A shared library that has no code, and only gives a name to an address in this process.

ONNX Runtime's Python module takes custom operators only from a library's path, and there may be
no linker to make one.
"""

from __future__ import annotations

import struct
import sys
from pathlib import Path

_SHARED_OBJECT, _READ_WRITE, _ABSOLUTE, _GLOBAL_FUNCTION = 3, 6, 0xFFF1, 0x12
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_HASH, _NAMES, _SYMBOLS, _NAMES_LENGTH, _SYMBOL_LENGTH = 4, 5, 6, 10, 11
_HEADER, _SEGMENT, _ENTRY, _SYMBOL = map(struct.Struct, ("<HHIQQQI6H", "<II6Q", "<qQ", "<IBBHQQ"))
_IDENTITY = b"\x7fELF\2\1\1".ljust(16, b"\0")  # 64 bits, little-endian.
_PAGE = 2**16


def library_naming(name: str, address: int) -> bytes:
    with Path(sys.executable).open("rb") as interpreter:
        machine = _HEADER.unpack_from(interpreter.read(64), len(_IDENTITY))[1]
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
    buckets = struct.pack("<5I", 1, 2, 1, 0, 0)  # A hash table with one bucket, for symbol 1.
    names = b"\0" + name.encode() + b"\0"
    segments_at = len(_IDENTITY) + _HEADER.size
    dynamic_at = segments_at + 3 * _SEGMENT.size
    symbols_at = dynamic_at + 6 * _ENTRY.size
    names_at = (buckets_at := symbols_at + len(symbols)) + len(buckets)
    entries = {_HASH: buckets_at, _NAMES: names_at, _SYMBOLS: symbols_at}
    entries |= {_NAMES_LENGTH: len(names), _SYMBOL_LENGTH: _SYMBOL.size, 0: 0}
    dynamic = b"".join(_ENTRY.pack(*entry) for entry in entries.items())
    segments = (
        _SEGMENT.pack(kind, _READ_WRITE, start, start, start, length, length, alignment)
        for kind, start, length, alignment in (
            (_LOAD, 0, names_at + len(names), _PAGE),
            (_DYNAMIC, dynamic_at, len(dynamic), 8),
            (_STACK, 0, 0, 16),  # Without it, the loader would make the stack executable.
        )
    )
    lengths = segments_at, _SEGMENT.size, 3, 0, 0, 0
    header = _HEADER.pack(_SHARED_OBJECT, machine, 1, 0, segments_at, 0, 0, *lengths)
    return b"".join([_IDENTITY, header, *segments, dynamic, symbols, buckets, names])
