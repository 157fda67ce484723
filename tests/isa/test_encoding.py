import contextlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.raw_tasks import matmul

from pumice.isa import encoding
from pumice.isa.fields import REGISTERS
from pumice.isa.registers import PC
from pumice.isa.rules.table import BrokenProgram
from pumice.isa.task import Enable, Task

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
words32 = st.integers(0, 2**32 - 1)
OFFSETS = [o for o, register in REGISTERS.items() if register.block is not PC and o != 0x4100]
FIELDS = [field for register in REGISTERS.values() for field in register.fields.values()]


@st.composite
def tasks(draw):
    order = tuple(draw(st.lists(st.sampled_from(OFFSETS), max_size=30)))
    values = {offset: draw(words32) for offset in order}
    entries = draw(st.lists(st.integers(0, 0xFFFF), max_size=5))
    table = ((0x4100, 0x20000), *((0x4104, entry) for entry in entries)) if entries else ()
    return Task(Enable(draw(st.sampled_from([0x0D, 0x1D, 0x18]))), order, values, table)


@quick
@given(st.lists(tasks(), min_size=1, max_size=4), st.integers(0, 2**25))
def test_a_linked_chain_decodes_to_its_tasks(chain, line):
    iova = 64 * line
    encoded = encoding.encode(chain, iova, linked=True)
    data = encoded.words.view(np.uint8)
    assert data.size == encoding.encoded_size(chain)

    def read(address, size):
        assert address - iova + size <= data.size
        return data[address - iova :][:size]

    walked = list(encoding.walk(read, iova, encoding.amount(encoding.length(chain[0])), len(chain)))
    assert [decoded.task for _, decoded in walked] == chain
    assert [fetched.iova for fetched, _ in walked] == encoded.addresses
    assert walked[-1][1].next_address is None


@quick
@given(st.sampled_from(FIELDS), words32, st.data())
def test_a_field_keeps_its_value_and_its_neighbours(field, word, data):
    value = data.draw(st.integers(0, 2**field.bits - 1))
    result = field.insert(word, value)
    assert field.extract(result) == value
    assert result & ~field.mask == word & ~field.mask


@quick
@given(st.integers(0, 111), st.integers(0, 2**64 - 1))
def test_any_damaged_word_decodes_or_is_refused(position, word):
    words = encoding.encode([matmul(4, 32, 16)], 0, linked=False).words.tolist()
    words[position] = word
    with contextlib.suppress(BrokenProgram):
        assert set(encoding.decode(words).task.values) <= REGISTERS.keys()


def test_amounts_are_those_captured_from_the_vendor_runtime():
    assert [encoding.amount(body + 4) for body in (108, 17, 13, 12)] == [55, 10, 8, 7]


def test_a_linked_tail_is_the_vendors():
    tail = encoding.tail(matmul(4, 32, 16), 0xFFFF_0380, 112)
    assert tail == [0x0101_FFFF_0380_0010, 0x0101_0000_0037_0014, 0x41 << 48, 0x0081_0000_000D_0008]


def test_no_two_fields_share_a_bit():
    for register in REGISTERS.values():
        masks = [field.mask for field in register.fields.values()]
        assert sum(masks) == np.bitwise_or.reduce(masks) < 2**32
