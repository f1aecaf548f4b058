"""Codes of 4, 8 and 12 bits as bytes. Inputs are flat arrays of int32."""

from trainworthy.formats.arrays import Array, cast, constant, library_of

_GROUPS = {4: (2, 1), 8: (1, 1), 12: (8, 12)}  # by bits: so many codes fill so many bytes


def pack(codes: Array, bits: int) -> Array:
    library = library_of(codes)
    padding = constant([0] * (-len(codes) % _GROUPS[bits][0]), like=codes, dtype="int32")
    codes = library.concatenate([codes, padding])
    first, second = codes[0::2], codes[1::2]
    if bits == 4:
        codes = first | second << 4
    elif bits == 12:
        stream = _interleave(first >> 4, (first & 0xF) << 4 | second >> 8, second & 0xFF)
        codes = _swap_word_bytes(stream)
    return cast(codes, "uint8")


def unpack(data: Array, bits: int, count: int) -> Array:
    if count < 0:
        raise ValueError(f"count must not be negative, got {count}")
    group_codes, group_bytes = _GROUPS[bits]
    needed = -(-count // group_codes) * group_bytes
    if len(data) < needed:
        raise ValueError(f"{count} codes take {needed} bytes, but the data has {len(data)}")
    data = data[:needed]
    if bits == 4:
        data = _interleave(data & 0xF, data >> 4)
    elif bits == 12:
        stream = _swap_word_bytes(data)
        high, middle, low = stream[0::3], stream[1::3], stream[2::3]
        data = _interleave(high << 4 | middle >> 4, (middle & 0xF) << 8 | low)
    return data[:count]


def _swap_word_bytes(data: Array) -> Array:
    """12-bit codes run highest bit first through 32-bit words that are stored little-endian."""
    return _interleave(*(data[start::4] for start in (3, 2, 1, 0)))


def _interleave(*columns: Array) -> Array:
    return library_of(columns[0]).stack(columns, 1).reshape(-1)
