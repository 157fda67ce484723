"""Reads and writes packs from docs/formats.md alone, with none of pumice's code."""

import json
import zlib

import ml_dtypes
import numpy as np


def parse(path):
    """The metadata, and each tensor as [dtype, shape, bytes]. It checks every checksum."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    about, data = header.pop("__metadata__"), content[start:]
    tensors = {
        name: [each["dtype"], each["shape"], data[slice(*each["data_offsets"])]]
        for name, each in header.items()
    }
    sums = np.frombuffer(tensors.pop("checksums")[2], "<u4").tolist()
    covered = [content[:start], *(tensors[name][2] for name in sorted(tensors))]
    assert sums == [*map(zlib.crc32, covered)]
    return about, tensors


def matrix(described, tiles, scales):
    """The [K, N] values of an entry of `weights`."""
    kind = described["quant"] or described["dtype"]
    if kind == "int4":
        values, group = (np.stack([tiles & 15, tiles >> 4], -1) ^ 8) - 8.0, 64
    elif kind in ("w8a8", "int8"):
        values, group = tiles.view(np.int8), 32
    else:
        values, group = tiles.view(ml_dtypes.bfloat16 if kind == "bfloat16" else "<f2"), 16
    groups, depth, _ = tiles.shape
    columns = values.astype(float).reshape(groups, depth, group, 32).swapaxes(1, 2)
    if kind == "w8a8":
        signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
        columns = columns.reshape(-1, 64) @ signs / 8
    k, n = described["shape"]
    return columns.reshape(groups * group, -1)[:n, :k].T * (scales if scales.size else 1)


def rewrite(path, change):
    """Saves a pack again with sound checksums, after `change(metadata, tensors)`."""
    about, tensors = parse(path)
    change(about, tensors)
    count = 1 + len(tensors)
    header, end = {"__metadata__": about}, 0
    listed = {"checksums": ["U32", [count], bytes(4 * count)]} | tensors
    for name, (dtype, shape, data) in listed.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header, separators=(",", ":")).encode()
    start = len(text).to_bytes(8, "little") + text
    sums = [*map(zlib.crc32, [start, *(tensors[name][2] for name in sorted(tensors))])]
    data = b"".join(each[2] for each in tensors.values())
    path.write_bytes(start + np.array(sums, "<u4").tobytes() + data)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)
