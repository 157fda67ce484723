"""Convolution and pooling tasks from bare register words, as in `raw_tasks`."""

import numpy as np

from pumice.isa.registers import REGISTERS
from pumice.isa.task import Enable, Task
from support.raw_tasks import FP16, changed, half_bits, matmul, pair


def convolution(
    channels, size, kernels, taps, outputs, precision=FP16, out=None, *, depthwise=False, **more
):
    """`size`, `taps`, `outputs` and the optional `stride`, `dilation` and `pad` are (y, x)."""
    (height, width), (down, across) = size, outputs
    stride, dilation = more.get("stride", (1, 1)), more.get("dilation", (1, 1))
    pad = more.get("pad", (0, 0))
    out = precision if depthwise else out
    task = matmul(down * across, channels, kernels, precision, out)
    row, pixels = precision.nbytes(channels), down * across
    entries = -(-width * row // 64)
    banks = -(-height * entries // 512)
    kernel = taps[0] * taps[1] * row
    words = {
        0x1010: height + 1 << 4,
        0x1014: dilation[0] - 1 << 21 | dilation[1] - 1 << 16 | stride[0] << 3 | stride[1],
        **dict.fromkeys((0x1020, 0x1084), pair(width, height)),
        0x1028: across,
        0x1030: kernel * (1 if depthwise else kernels),
        0x1034: kernel,
        0x1038: taps[1] << 24 | taps[0] << 16 | (1 if depthwise else kernels),
        0x1040: 12 - banks << 4 | banks,
        0x1044: entries,
        0x1068: pad[1] << 4 | pad[0],
        0x107C: 4 * width,
        0x1080: width * (height - 4) % 2**28,
        **dict.fromkeys((0x3014, 0x405C), pair(down - 1, across - 1)),
        0x4030: across - 1,
        0x4034: down - 1,
    }
    if depthwise:
        words |= {0x100C: precision * 0x90 | 3, 0x3010: precision << 8 | 3, 0x400C: 0x1FC}
        words |= {0x4050: 0x36C, 0x40C0: 64 * pixels}
    return changed(task, words)


def pooling(channels, size, taps, stride, pad, method, precision=FP16):
    outputs = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(size, taps, stride, pad, strict=True)]
    surface, floats = 16 * outputs[0] * outputs[1], precision is FP16
    reciprocals = [half_bits(65536 / k) if floats else 65536 // k for k in taps if not method]
    words = {
        **dict.fromkeys((0x6004, 0x7004), 0xE),
        **dict.fromkeys((0x600C, 0x700C), size[1] - 1),
        **dict.fromkeys((0x6010, 0x7010), size[0] - 1),
        **dict.fromkeys((0x6014, 0x6020, 0x7014), channels - 1),
        0x6018: outputs[1] - 1,
        0x601C: outputs[0] - 1,
        0x6024: 0x10 + method,
        0x6034: stride[0] - 1 << 20 | stride[1] - 1 << 16 | taps[0] - 1 << 8 | taps[1] - 1,
        **dict(zip((0x603C, 0x6038), reciprocals or (0, 0), strict=True)),
        0x6040: pad[0] * 0x1010 | pad[1] * 0x101,
        0x6044: [0, 0xFC00, 0x7C00][method] if floats else [0, 0x7FF80, 127][method],
        0x6048: 0,
        0x6070: 0x100000,
        0x607C: surface,
        0x6084: surface | precision,
        0x60DC: 3,
        0x701C: 0,
        0x7024: 16 * size[1],
        0x7028: 16 * size[0] * size[1],
        0x7030: 2 if floats else 1,
    }
    assert words.keys() <= REGISTERS.keys()
    return Task(Enable(0x60), tuple(words), words)


def cube(image):
    """[C, H, W] as the NPU lays it out."""
    return image.reshape(-1, 16 // image.itemsize, image[0].size).transpose(0, 2, 1)


def image_at(bench, iova, shape, dtype):
    atoms = bench.get(iova, dtype, np.prod(shape)).reshape(
        -1, shape[1] * shape[2], 16 // np.dtype(dtype).itemsize
    )
    return atoms.transpose(0, 2, 1).reshape(shape)


def direct_weights(weights):
    """[N, C, kh, kw] as the NPU lays it out, with a last group and block that may be partial."""
    group = 32 // weights.itemsize
    starts = [(n, c) for n in range(0, len(weights), group) for c in range(0, weights.shape[1], 32)]
    blocks = (weights[n : n + group, c : c + 32].transpose(2, 3, 0, 1) for n, c in starts)
    return np.concatenate([block.ravel() for block in blocks])


def depthwise_weights(weights):
    """[C, kh, kw] likewise."""
    group = 64 // weights.itemsize
    blocks = (weights[c : c + group].transpose(1, 2, 0) for c in range(0, len(weights), group))
    return np.concatenate([block.ravel() for block in blocks])


def windows(image, taps, outputs, stride=(1, 1), dilation=(1, 1), pad=(0, 0), value=0):
    """[C, Ho, kh, Wo, kw] in float64. `value` fills the border, and may differ by channel."""
    padded = np.empty((len(image), image.shape[1] + 64, image.shape[2] + 64))
    padded[:] = np.reshape(value, (-1, 1, 1))
    padded[:, pad[0] : pad[0] + image.shape[1], pad[1] : pad[1] + image.shape[2]] = image
    axes = zip(outputs, stride, taps, dilation, strict=True)
    ys, xs = (np.add.outer(np.arange(n) * s, np.arange(k) * d) for n, s, k, d in axes)
    return padded[:, ys][..., xs]
