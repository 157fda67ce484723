"""The digest by which an offloaded layer sees that its weight has changed."""

import itertools

import numpy as np
import pytest

from pumice.host.call import Call

pytestmark = pytest.mark.usefixtures("instruction_set")


def digest(x):
    out = np.zeros(1, np.uint64)
    Call("fingerprint", x=x, size=x.nbytes, out=out).run()
    return out


def in_python(content):
    """The bytes that fill no word, if any, make a last word with zeros."""
    total = 0
    for index in range(len(content) // 8 + 1):
        word = int.from_bytes(content[8 * index : 8 * index + 8], "little")
        for _ in range(2):
            high, low = divmod(word ^ ((index + 1) * 0x9E3779B97F4A7C15 % 2**64), 2**32)
            word = (high * low + word) % 2**64
        total += word
    return total % 2**64


def random_bytes(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 70, 515, 1_000_003])
@pytest.mark.parametrize("offset", [0, 3])
def test_any_size_at_any_address(size, offset, on_any_threads):
    x = random_bytes(offset + size)[offset:]
    assert int(digest(x)[0]) == in_python(x.tobytes())
    on_any_threads(lambda: digest(x))


@pytest.mark.parametrize("x", [np.zeros(77, np.uint8), random_bytes(77)], ids=["zeros", "random"])
def test_every_bit_counts(x):
    flips = np.packbits(np.eye(8 * len(x), dtype=bool), axis=1)
    seen = {digest(changed).item() for changed in (x, *(x ^ flips))}
    assert len(seen) == 1 + len(flips)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_changes_that_a_plain_sum_would_miss(dtype):
    x = np.random.default_rng(0).standard_normal((64, 64)).astype(dtype)
    changes = (x, -x, x.T, x[::-1], x[:, ::-1], np.roll(x, 4), x[[1, 0, *range(2, 64)]])
    assert len({digest(changed.copy()).item() for changed in changes}) == len(changes)


def test_weights_of_few_values_differ():
    signs = np.array(list(itertools.product([1, -1], repeat=12)), np.float32)
    permutations = np.eye(7, dtype=np.float32)[list(itertools.permutations(range(7)))]
    for weights in (signs, permutations):
        assert len({digest(weight.copy()).item() for weight in weights}) == len(weights)
