"""Turns LLVM's relocatable AMDGPU object into the shared object (.hsaco) that ROCm's loader takes.

Every relocation is relative and is resolved here. Addresses equal file offsets.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from roller.ops.errors import RollerError

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT_HEADER = struct.Struct("<IIQQQQQQ")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_DYNAMIC_ENTRY = struct.Struct("<QQ")

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 11
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE = 1, 2, 4
_PF_X, _PF_W, _PF_R = 1, 2, 4
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_ET_DYN = 3
_ABSOLUTE = 0xFFF1
_PAGE = 4096
_SEGMENTS = 5
# R_AMDGPU_REL32, REL64, REL32_LO and REL32_HI: the bytes written, and the shift of symbol + addend - place.
_RELATIVE = {4: (4, 0), 5: (8, 0), 10: (4, 0), 11: (4, 32)}


@dataclass
class _Section:
    name: str
    kind: int
    flags: int
    data: bytearray
    alignment: int = 1
    link: int = 0
    info: int = 0
    entry_size: int = 0
    address: int = 0

    @property
    def end(self) -> int:
        return self.address + len(self.data)


class _Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: int
    value: int
    size: int


def _string(table: bytes | bytearray, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _string_table(names: list[str]) -> bytearray:
    return bytearray("\0".join(["", *names, ""]).encode())


def _place_in(table: bytearray, name: str) -> int:
    return table.index(f"\0{name}\0".encode()) + 1


def _read(relocatable: bytes) -> tuple[list[_Section], list[_Symbol]]:
    header = _FILE_HEADER.unpack_from(relocatable)
    table, count, names_index = header[6], header[12], header[13]
    rows = [_SECTION_HEADER.unpack_from(relocatable, table + i * _SECTION_HEADER.size) for i in range(count)]
    names = rows[names_index][4]
    sections = [
        _Section(
            _string(relocatable, names + name), kind, flags, bytearray(relocatable[at : at + size]), align, link, info
        )
        for name, kind, flags, _, at, size, link, info, align, _ in rows
    ]
    symbols = next(section for section in sections if section.kind == _SYMTAB)
    strings = sections[symbols.link].data
    return sections, [_Symbol(_string(strings, name), *rest) for name, *rest in _SYMBOL.iter_unpack(symbols.data)]


def _relocate(sections: list[_Section], symbols: list[_Symbol]) -> None:
    for table in sections:
        if table.kind != _RELA or not (patched := sections[table.info]).flags & _ALLOC:
            continue
        for offset, kind, symbol_index, addend in _RELOCATION.iter_unpack(table.data):
            symbol = symbols[symbol_index]
            if not symbol.section:
                raise RollerError(f"the kernel refers to {symbol.name}, which is not defined")
            if kind not in _RELATIVE:
                raise RollerError(f"cannot link {symbol.name}: relocation type {kind} is not relative")
            size, shift = _RELATIVE[kind]
            distance = sections[symbol.section].address + symbol.value + addend - patched.address - offset
            patched.data[offset : offset + size] = (distance >> shift).to_bytes(size, "little", signed=True)


def _segment(kind: int, flags: int, start: int, end: int, alignment: int = _PAGE) -> bytes:
    return _SEGMENT_HEADER.pack(kind, flags, start, start, start, end - start, end - start, alignment)


def link(relocatable: bytes) -> bytes:
    sections, symbols = _read(relocatable)
    loaded = [section for section in sections if section.flags & _ALLOC and section.data]
    if writable := [section.name for section in loaded if section.flags & _WRITE]:
        raise RollerError(f"cannot link {writable[0]}: a kernel may have no writable global data")
    notes = [section for section in loaded if section.kind == _NOTE]
    code = [section for section in loaded if section.flags & _EXECUTE]
    constants = [section for section in loaded if section.flags & _EXECUTE == 0 and section.kind == _PROGBITS]
    exported = [symbol for symbol in symbols if symbol.info >> 4 and 0 < symbol.section < _ABSOLUTE]

    names = _string_table([symbol.name for symbol in exported])
    count = len(exported) + 1
    symbol_table = bytearray(count * _SYMBOL.size)
    # One bucket, whose chain runs from the last symbol to the first, holds them all.
    chains = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    dynsym = _Section(".dynsym", _DYNSYM, _ALLOC, symbol_table, 8, link=3, info=1, entry_size=_SYMBOL.size)
    hashes = _Section(".hash", _HASH, _ALLOC, bytearray(chains), 4, link=1, entry_size=4)
    dynstr = _Section(".dynstr", _STRTAB, _ALLOC, names)
    dynamic = _Section(".dynamic", _DYNAMIC, _ALLOC | _WRITE, bytearray(6 * 16), 8, link=3, entry_size=16)
    read_only = [dynsym, hashes, dynstr, *notes, *constants]
    output = [*read_only, *code, dynamic]
    # ROCm's loader looks for kernels in .symtab, not in .dynsym.
    output.append(_Section(".symtab", _SYMTAB, 0, symbol_table, 8, len(output) + 2, 1, _SYMBOL.size))
    output.append(_Section(".strtab", _STRTAB, 0, names))
    section_names = _string_table([*(section.name for section in output), ".shstrtab"])
    output.append(_Section(".shstrtab", _STRTAB, 0, section_names))

    end = _FILE_HEADER.size + _SEGMENTS * _SEGMENT_HEADER.size
    for section in output:
        starts_segment = section is code[0] or section is dynamic
        section.address = end + -end % (_PAGE if starts_segment else max(section.alignment, 1))
        end = section.end

    _relocate(sections, symbols)
    for index, symbol in enumerate(exported, 1):
        home = sections[symbol.section]
        placed = symbol._replace(section=output.index(home) + 1, value=home.address + symbol.value)
        _SYMBOL.pack_into(symbol_table, index * _SYMBOL.size, _place_in(names, symbol.name), *placed[1:])
    entries = {
        _DT_SYMTAB: dynsym.address,
        _DT_SYMENT: _SYMBOL.size,
        _DT_STRTAB: dynstr.address,
        _DT_STRSZ: len(names),
        _DT_HASH: hashes.address,
        _DT_NULL: 0,
    }
    dynamic.data[:] = b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in entries.items())

    image = bytearray(end + -end % 8)
    identity, _, machine, version, _, _, _, flags, *_ = _FILE_HEADER.unpack_from(relocatable)
    sizes = (_FILE_HEADER.size, _SEGMENT_HEADER.size, _SEGMENTS, _SECTION_HEADER.size, len(output) + 1, len(output))
    headers = [
        _FILE_HEADER.pack(identity, _ET_DYN, machine, version, 0, _FILE_HEADER.size, len(image), flags, *sizes),
        _segment(_PT_LOAD, _PF_R, 0, read_only[-1].end),
        _segment(_PT_LOAD, _PF_R | _PF_X, code[0].address, code[-1].end),
        _segment(_PT_LOAD, _PF_R | _PF_W, dynamic.address, dynamic.end),
        _segment(_PT_DYNAMIC, _PF_R | _PF_W, dynamic.address, dynamic.end, 8),
        _segment(_PT_NOTE, _PF_R, notes[0].address, notes[-1].end, 4),
    ]
    image[: sum(map(len, headers))] = b"".join(headers)
    image += bytes(_SECTION_HEADER.size)
    for section in output:
        image[section.address : section.end] = section.data
        place = (section.address if section.flags & _ALLOC else 0, section.address, len(section.data))
        details = (section.link, section.info, section.alignment, section.entry_size)
        image += _SECTION_HEADER.pack(
            _place_in(section_names, section.name), section.kind, section.flags, *place, *details
        )
    return bytes(image)
