"""The compact formats as docs/formats.md describes them, a channel at a time. It shares no code with the package."""

import functools
import struct

import torch

TOPS = {"int8": (127, 127), "k6v4": (31.5, 7.5)}


@functools.cache
def rotation(kv_format, size):
    """float64. What is rounded is `head @ rotation`."""
    if kv_format == "int8":
        return torch.eye(size, dtype=torch.float64)
    flips = [c * c * 0x9E3779B9 % 2**32 >= 2**31 for c in range(size)]
    rows = [[(-1) ** (flips[c] + (c & r).bit_count()) for r in range(size)] for c in range(size)]
    return torch.tensor(rows, dtype=torch.float64) / size**0.5


def parse(spec, row):
    """One row's bytes as its key and its value."""
    d, dv = spec.head_dim, spec.value_dim
    if spec.kv_format == "fp8_ds_mla":
        scales = struct.unpack_from("<4f", row, 512)
        main = [_e4m3(code) * scales[channel // 128] for channel, code in enumerate(row[:512])]
        tail = [struct.unpack("<f", b"\0\0" + row[at : at + 2])[0] for at in range(528, 656, 2)]
        return [torch.tensor(channels, dtype=torch.float64) for channels in (main + tail, main)]
    if spec.kv_format == "int8":
        values_at = -(-d // 16) * 16
        levels = struct.unpack_from(f"{d}b", row), struct.unpack_from(f"{dv}b", row, values_at)
    else:
        planes, keys = [row[i * d // 4 : (i + 1) * d // 4] for i in range(3)], []
        for a, b, c in zip(*planes, strict=True):
            keys += [a % 64, b % 64, c % 64, a // 64 + 4 * (b // 64) + 16 * (c // 64)]
        values = [code for byte in row[3 * d // 4 : 3 * d // 4 + dv // 2] for code in (byte % 16, byte // 16)]
        levels = [code - 31.5 for code in keys], [code - 7.5 for code in values]
    *steps, zeros = struct.unpack("<ffQ", row[-16:])
    assert zeros == 0
    return [
        torch.tensor(own, dtype=torch.float64) * step @ rotation(spec.kv_format, len(own)).T
        for own, step in zip(levels, steps, strict=True)
    ]


def check_rounded(kv_format, got, want):
    """Keys and values that were read back are, after the rotation, within half a step of those written."""
    if kv_format == "fp8_ds_mla":  # a scale is under twice what it must be, and e4m3's least step is 2^-9
        least = want[1].abs().amax(-1, keepdim=True).clamp(min=448e-4) / 448 * 2**-9
        assert ((got[1] - want[1]).abs() <= want[1].abs() / 16 + least).all()
        torch.testing.assert_close(got[0][..., 512:], want[0][..., 512:], rtol=2**-8, atol=1e-5)
        return
    for read, written, top in zip(got, want, TOPS[kv_format], strict=True):
        read, written = (x.double() @ rotation(kv_format, x.shape[-1]).to(x.device) for x in (read, written))
        largest = written.abs().amax(-1, keepdim=True)
        assert ((read - written).abs() <= largest * (0.5 / top + 1e-5)).all()


def _e4m3(code):
    exponent, fraction = code >> 3 & 15, (code & 7) / 8
    return (-1) ** (code >> 7) * ((1 + fraction) * 2.0 ** (exponent - 7) if exponent else fraction * 2.0**-6)
