"""Reading what a compiled kernel records of its parameters, from a cubin or from PTX."""

import ctypes
import re
import struct

_ELF = b"\x7fELF"
_SIZED_VALUE = 4  # The one format of an attribute that has bytes after its header.
_PARAMETER = 0x17  # EIATTR_KPARAM_INFO
_PTX_PARAMETER = re.compile(
    r"\.param (?:\.align (\d+) )?\.[a-z](\d+) (?:\.ptr (?:\.\w+ )*?\.align \d+ )?\w+(?:\[(\d+)\])?"
)


def parameters(image, symbol):
    """The offset and the size of each parameter. PTX leaves offsets to C's rules."""
    if not image.startswith(_ELF):
        return _declared(image.decode(), symbol.decode())
    info, at, found = _sections(image)[b".nv.info." + symbol], 0, {}
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if attribute == _PARAMETER:
            ordinal, offset, rest = struct.unpack_from("<HHI", info, at + 8)
            found[ordinal] = offset, rest >> 18
        at += 4 + length * (form == _SIZED_VALUE)
    return [found[ordinal] for ordinal in range(len(found))]


def image_at(address):
    """The cubin, or the PTX without its closing zero, that starts there."""
    if ctypes.string_at(address, 4) != _ELF:
        return ctypes.string_at(address)
    start, size, count, _ = _section_table(ctypes.string_at(address, 64))
    return ctypes.string_at(address, start + size * count)


def _declared(ptx, symbol):
    found, end = [], 0
    declarations = ptx.partition(f".entry {symbol}(")[2].partition(")")[0]
    for alignment, bits, count in _PTX_PARAMETER.findall(declarations):
        size = int(bits) // 8 * int(count or 1)
        end += -end % int(alignment or size)
        found.append((end, size))
        end += size
    return found


def _section_table(image):
    return struct.unpack_from("<Q10xHHH", image, 0x28)


def _sections(image):
    start, size, count, of_names = _section_table(image)
    headers = [struct.unpack_from("<I20xQQ", image, start + size * n) for n in range(count)]
    names = image[headers[of_names][1] :]
    return {
        names[name : names.index(0, name)]: image[at : at + length] for name, at, length in headers
    }
