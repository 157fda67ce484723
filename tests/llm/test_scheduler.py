"""The engine and its scheduler without a device, over a pool that holds tokens in lists."""

import random
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from pumice.compiler.pages import PAGE, Geometry
from pumice.errors import DeviceError, OutOfMemoryError
from pumice.llm.engine.drafts import Lookup
from pumice.llm.engine.engine import Engine
from pumice.llm.engine.prefixes import MOST_KEPT, shared_length
from pumice.llm.engine.scheduler import MOST_SEQUENCES
from pumice.llm.engine.sequence import Sequence
from pumice.nn.rope import Rope


def digest(memory, token, is_prompt):
    """What a token leaves in the pool depends on all before it, and on how it was computed."""
    return zlib.crc32(bytes([token, is_prompt]), memory)


def alone(prompt, count):
    memory, tokens = 0, []
    for token in prompt:
        memory = digest(memory, token, True)
    for _ in range(count):
        tokens.append(memory % 251)
        memory = digest(memory, tokens[-1], False)
    return tokens


class Paper:
    """Stands in for a runner. It checks that every token that a row sees is its sequence's."""

    widths = (16, 8)

    def __init__(self, pages, slots=0, memory=10**6, window=0):
        self.geometry, config = Geometry(1, 1, 32), SimpleNamespace(rope=Rope(np.ones(1)))
        self.network = SimpleNamespace(geometry=self.geometry, config=config, window=window)
        self.pool, self.recent = (None, self) if window else (self, None)
        self.pages, self.slots, self.memory = [], {0: 0}, memory
        self.runs, self.fails = [], lambda parts: False
        self.engine = Engine(self, pages * self.geometry.page_bytes)
        self.engine.prefixes.slots = slots
        self.engine._scheduler.__init__(self.engine.prefixes, config.rope)

    def grow(self, count):
        if count > self.memory:
            raise OutOfMemoryError("no more pages")
        self.pages += [[None] * PAGE for _ in range(count - len(self.pages))]

    def run(self, parts):
        self.runs.append([(part.entry.is_prompt, len(part.ids)) for part in parts])
        assert sum(len(part.ids) for part in parts) <= (PAGE if parts[0].entry.is_prompt else 16)
        for part in (part for part in parts if part.copy):
            source, target = (part.twins[page] if self.recent else page for page in part.copy)
            self.pages[target] = list(self.pages[source])
        results = [self._compute(part) for part in parts]
        if self.fails(parts):
            raise DeviceError("the job timed out")
        return results

    def _compute(self, part):
        start, _, pages, is_prompt, before, after, _ = (
            part.in_window(self.network.window) if self.recent else part.entry
        )
        seen = [cell for page in pages for cell in self.pages[page]][:start]
        assert [token for token, _ in seen] == part.sequence.ids[part.entry.start - start :][:start]
        assert start >= min(part.entry.start, self.network.window - 1)
        memory, logits = seen[-1][1] if seen else 0, []
        assert not self.engine.is_recurrent or self.slots[before] == memory
        for at, token in enumerate(part.ids, start):
            memory = digest(memory, token, is_prompt)
            self.pages[pages[at // PAGE]][at % PAGE] = (token, memory)
            logits.append([memory % 251])
        self.slots[after] = memory
        return np.array(logits[len(logits) - part.wanted :], np.float32)

    def start(self, prompt, count, **fields):
        sequence = Sequence(list(prompt), len(prompt), count, lambda x: int(x[0]), **fields)
        return Reader(self.engine, sequence)

    def finish(self, *readers):
        while [reader for reader in readers if reader.read()]:
            self.engine.step()
        return readers[0]

    def computed(self):
        return sum(rows for run in self.runs for _, rows in run)


class Reader:
    def __init__(self, engine, sequence):
        self.sequence, self.source = sequence, engine.follow(sequence)
        self.tokens, self.error = [], None

    def read(self):
        """Takes the tokens that are ready, and says whether more will come."""
        try:
            while (token := next(self.source)) is not None:
                self.tokens.append(token)
        except (DeviceError, StopIteration) as error:
            self.error = self.error or (error if isinstance(error, DeviceError) else None)
            return False
        return True

    @property
    def is_right(self):
        ids, prompt = self.sequence.ids, self.sequence.prompt
        return self.tokens == alone(ids[:prompt], self.sequence.limit)


class Oracle:
    """A drafter that is right for a random number of tokens."""

    def __init__(self, prompt, count, chance):
        self.truth, self.chance = [*prompt, *alone(prompt, count)], chance

    def propose(self, ids, most):
        truth = self.truth[len(ids) : len(ids) + most]
        return [token ^ (self.chance.random() < 0.3) for token in truth]

    def judge(self, proposed, accepted):
        assert 0 <= accepted <= proposed


def text(count, seed=0):
    return list(random.Random(seed).randbytes(count))


@pytest.mark.parametrize(
    ("slots", "window"),
    [(0, 0), (6, 0), (40, 0), (0, 200), pytest.param(0, 2, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("seed", range(12))
def test_any_crowd_gets_its_lone_answers_within_the_budget(seed, slots, window):
    """Readers come, pause and vanish. They continue each other's words, and shared runs fail."""
    chance = random.Random(seed)
    pages = chance.choice([4, 7, 30])
    paper = Paper(pages, slots, window=window) if seed % 2 else Paper(100, slots, pages, window)
    paper.fails = lambda parts: len(parts) > 1 and chance.random() < 0.05
    texts, active, done = [text(600)], [], []
    while len(done) < 40:
        if len(active) < 24 and chance.random() < 0.4:
            start = chance.choice(texts)[: chance.choice([1, 250, 256, 300, 512, 700])]
            prompt, count = start + text(chance.choice([0, 1, 30]), chance.random()), 20
            drafter = chance.choice([None, Oracle(prompt, count, chance)])
            active.append(paper.start(prompt, count, drafter=drafter, owner=chance.randrange(2)))
            texts.append(prompt + alone(prompt, count))
        for reader in list(active):
            if chance.random() < 0.005:
                active.remove(reader)
                reader.source.close()
            elif chance.random() < 0.8 and not reader.read():
                active.remove(reader)
                done.append(reader)
        paper.engine.step()
    assert all(reader.is_right for reader in done)
    assert len(paper.pages) <= pages and (not slots or len(paper.slots) <= slots)
    assert max(map(len, paper.runs)) > 1


def test_a_window_keeps_what_the_next_prompts_will_start_with():
    def cached(prompt, count=2):
        reader = paper.finish(paper.start(prompt, count))
        assert reader.is_right
        return reader.sequence.cached_tokens

    paper, system = Paper(100, window=100), text(300)
    first = system + text(2000, 1)
    assert cached(first, 1500) == 0 and len(paper.pages) <= 5
    assert cached(first + text(9, 2)) == len(first)
    # The end of the system prompt had left the window, until a prompt parted there.
    assert [cached(system + text(2000, seed)) for seed in (3, 4)] == [0, len(system)]


def test_the_check_sees_a_decoded_token_that_is_reused_as_a_prompts():
    paper = Paper(8)
    first = paper.finish(paper.start(text(9), 5, is_exact=False))
    prompt = text(9) + first.tokens
    assert not paper.finish(paper.start(prompt, 5, is_exact=False)).is_right
    assert paper.finish(paper.start(prompt, 5)).is_right


def test_decoding_shares_its_runs_and_goes_on_between_a_long_prompts_chunks():
    paper = Paper(40)
    readers = [paper.start(text(5, seed), 30) for seed in range(3)]
    paper.finish(*readers, paper.start(text(4 * PAGE, 9), 1))
    chunks = [index for index, run in enumerate(paper.runs) if run == [(True, PAGE)]]
    assert all(paper.runs[index - 1] == [(False, 1)] * 3 for index in chunks[1:])
    assert len(chunks) == 4 and len(paper.runs) < 3 + 4 + 35


def test_a_short_prompt_does_not_wait_for_a_long_one():
    paper = Paper(40)
    long, short = paper.start(text(20 * PAGE), 1), paper.start(text(5, 1), 2)
    long.read()
    assert paper.finish(short).is_right and paper.computed() < 4 * PAGE


def test_prompts_that_arrive_together_compute_their_common_start_once():
    paper = Paper(40)
    readers = [paper.start(text(600) + text(9, seed + 1), 1) for seed in range(5)]
    paper.finish(*readers)
    assert [reader.sequence.cached_tokens for reader in readers] == [0, 600, 600, 600, 600]
    assert len(paper.pages) == 2 + 5 and all(reader.is_right for reader in readers)


def test_many_conversations_stay_cached_for_their_owners_and_the_oldest_goes_first():
    def cached(seed, owner="a"):
        return paper.finish(paper.start(text(300, seed), 2, owner=owner)).sequence.cached_tokens

    paper = Paper(6)
    assert [cached(seed) for seed in (1, 2, 3, 1, 2, 3, 1)] == [0, 0, 0, 299, 299, 299, 299]
    assert [cached(1, "b"), cached(1), cached(3), cached(2)] == [0, 299, 299, 0]


def test_a_lone_sequence_may_pass_the_budget_and_fails_only_when_memory_ends():
    paper = Paper(1, memory=3)
    short, long, huge = (paper.start(text(count, count), 9) for count in (9, 700, 800))
    paper.finish(short, long, huge)
    assert short.is_right and long.is_right and isinstance(huge.error, OutOfMemoryError)
    assert paper.finish(paper.start(text(700), 9)).is_right


def test_only_the_sequence_that_fails_alone_gets_the_error():
    paper = Paper(8)
    good, bad = paper.start(text(5), 9), paper.start(text(6, 1), 9)
    paper.fails = lambda parts: any(part.sequence is bad.sequence for part in parts) and bad.tokens
    paper.finish(good, bad)
    assert good.is_right and "timed out" in str(bad.error)


def test_an_answer_that_nobody_reads_stops_and_holds_nobody_up():
    paper = Paper(2)
    unread = [paper.start(text(5, seed), 50) for seed in range(2 * MOST_SEQUENCES)]
    for reader in unread:
        reader.read()
    assert paper.finish(paper.start(text(5, 99), 50)).is_right
    assert all(len(reader.sequence.ids) <= 5 + 2 for reader in unread)
    paper.finish(*unread)
    assert all(reader.is_right for reader in unread)


def test_the_count_of_prefixes_is_bounded():
    paper = Paper(1000)
    for seed in range(3 * MOST_KEPT):
        paper.finish(paper.start([seed, *text(20)], 1))
    assert len(paper.pages) == MOST_KEPT + 1


@pytest.mark.parametrize("shared", [0, 1, 255, 256, 257, 600])
def test_shared_length(shared):
    assert shared_length(text(600), [*text(600)[:shared], -1]) == shared
    assert shared_length(text(600)[:shared], text(600)) == shared


def test_lookup_copies_and_falls_silent_after_misses():
    passage, lookup = list(range(60)), Lookup()
    assert lookup.propose([*passage, 99, *range(5)], 7) == []
    assert lookup.propose([*passage, 99, *range(6)], 7) == [6, 7, 8]
    lookup.judge(3, 3)
    ids = [*passage, 99, *range(7)]
    assert lookup.propose(ids, 7) == list(range(7, 14))
    lookup.judge(7, 0)
    lookup.judge(3, 0)
    assert lookup.propose(ids, 7) == []
    assert lookup.propose([*passage, 99, *range(12)], 7) == [12, 13, 14]
