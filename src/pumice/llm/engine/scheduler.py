"""Decides which tokens of which sequences each run computes, and in which pages. It has no device.

Every sequence gets rows until all of its tokens are computed, and then draws another token. That
one rule covers prompts, decoding, drafts, and a sequence that has to compute its tokens again.

When pages run out, the oldest kept prefixes go first. Then sequences that nobody reads give theirs
up, and then the youngest. So the oldest always goes on, if need be beyond the budget.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from pumice.compiler.pages import PAGE, Entry, first_page
from pumice.errors import OutOfMemoryError
from pumice.host.sizes import ceil_div
from pumice.llm.engine.prefixes import Prefix, Prefixes, shared_length
from pumice.llm.engine.sequence import Sequence
from pumice.nn.rope import Rope

MOST_SEQUENCES = 16
"""So many run at once, and a decoding run has so many rows at most."""

# A program is compiled for each row count, so a prompt's chunks are padded to one of these.
_BUCKETS = (8, 16, 32, 64, 128, 192, PAGE)
_TURN_END = 8  # last tokens of a kept prompt, which the next turn may write differently
_WORTH_WAITING = 8  # tokens of a prompt that another sequence is about to compute


def bucket(rows: int, is_prompt: bool = True) -> int:
    """Even a prompt's lone token is padded, since fewer rows would round it as a decoded one."""
    return next(size for size in (_BUCKETS if is_prompt else (1, 2, 4, *_BUCKETS)) if size >= rows)


def chunk_sizes(position: int, count: int) -> list[int]:
    """Splits `count` tokens, at the cache's pages if that costs no more chunks or padding."""

    def split(first: int) -> list[int]:
        whole, rest = divmod(count - first, PAGE)
        return [size for size in (first, *[PAGE] * whole, rest) if size]

    aligned, plain = split(min(count, -position % PAGE)), split(0)
    is_free = len(aligned) <= len(plain) and sum(map(bucket, aligned)) <= sum(map(bucket, plain))
    return aligned if is_free else plain


class Part(NamedTuple):
    """One sequence's share of a run. The last `drafted` of its `ids` are guesses."""

    sequence: Sequence
    entry: Entry
    ids: list[int]
    drafted: int
    wanted: int
    """How many of its last rows need logits."""
    copy: tuple[int, int] | None
    """A page that must first be copied, and where to."""
    twins: Mapping[int, int]
    """For its pages, those of the layers with a sliding window."""

    def in_window(self, size: int) -> Entry:
        """Its entry for the layers with a window, as if the pages that have left it never were."""
        first = first_page(self.entry.start, size)
        pages = [self.twins[page] for page in self.entry.pages[first:]]
        return self.entry._replace(start=self.entry.start - first * PAGE, pages=pages)

    def without_drafts(self) -> "Part":
        ids = self.ids[: len(self.ids) - self.drafted]
        entry = self.entry._replace(rows=len(ids))
        return self._replace(entry=entry, ids=ids, drafted=0, wanted=self.wanted - self.drafted)


class Scheduler:
    """Only `add` may be called by several threads at once."""

    def __init__(self, prefixes: Prefixes, rope: Rope) -> None:
        self.prefixes, self._rope = prefixes, rope
        self._arrivals = deque[Sequence]()
        self._sequences: list[Sequence] = []
        """The oldest comes first. Those that hold a prefix run, and the others wait."""
        self._turn = 0
        # A run reads one state of each sequence and writes another.
        self._most = min(MOST_SEQUENCES, (prefixes.slots - 1) // 2 if prefixes.slots else PAGE)

    def add(self, sequence: Sequence) -> None:
        self._arrivals.append(sequence)

    def admit(self) -> bool:
        """Lets go of the sequences that are over, and starts waiting ones. Says if any started."""
        while self._arrivals:
            if self._arrivals[0] not in self._sequences:
                self._sequences.append(self._arrivals[0])
            self._arrivals.popleft()
        for sequence in [x for x in self._sequences if x.is_over]:
            self._release(sequence)
            self._sequences.remove(sequence)
        has_started = False
        for sequence in self._sequences:
            if (turn := self._rope.turning_point) and sequence.prompt <= turn < len(sequence.ids):
                sequence.held, sequence.prompt = None, len(sequence.ids)
        for sequence in self._sequences:
            if sequence.is_wanted and not sequence.held and not self._had_better_wait(sequence):
                if not self._start(sequence):
                    break
                has_started = True
        return has_started

    def decoding(self, widths: Callable[[], tuple[int, int]]) -> list[Part]:
        """Rows for all that are past their prompts.

        `widths` gives the most rows for one sequence, and up to how many drafts may fill the run.
        """
        ready = [
            x
            for x, held in self._running()
            if x.is_wanted and held.length >= x.prompt and self._provide(x)
        ]
        running = [(x, held) for x, held in self._running() if x in ready]
        counts, spare = {}, MOST_SEQUENCES - len(running)
        for sequence, held in running:
            count = min(self._due(sequence, held, len(sequence.ids)), 1 + spare)
            counts[sequence] = min(count, widths()[0]) if count > 1 else 1
            spare -= counts[sequence] - 1
        parts: list[Part] = []
        rows = sum(counts.values())
        for sequence, count in counts.items():
            drafts = self._draft(sequence, min(widths()) - rows) if sequence.drafter else []
            parts.append(self._part(sequence, count, drafts, parts))
            rows += len(drafts)
        return parts

    def prompt(self) -> list[Part]:
        """One chunk of one prompt. Prompts take turns, so a long one holds up no short one."""
        reading = [(x, held) for x, held in self._running() if held.length < x.prompt]
        self._turn += 1
        for index in range(len(reading)):
            sequence, held = reading[(self._turn + index) % len(reading)]
            if sequence.is_wanted and self._provide(sequence):
                count = chunk_sizes(held.length, self._due(sequence, held, sequence.prompt))[0]
                return [self._part(sequence, count, [], [])]
        return []

    def commit(self, part: Part) -> None:
        """Takes note of a run, after the sequence has drawn its tokens from the logits."""
        sequence, entry, held = part.sequence, part.entry, part.sequence.held
        assert held
        end = entry.start + entry.rows
        valid = min(end, len(sequence.ids) - 1) if part.drafted else end
        # A recurrent state can't be cut short, so the accepted tokens are then computed again.
        if valid == end or not self.prefixes.slots:
            held.length, held.slot, held.borrowed = valid, entry.after, None
            if valid in sequence.marks:
                self.prefixes.keep(held.cut(valid))
        if held.length == sequence.stop:
            sequence.is_over = True

    def fail(self, error: Exception) -> None:
        for sequence in self._sequences:
            if not sequence.is_over:
                sequence.fail(error)

    def _running(self) -> list[tuple[Sequence, Prefix]]:
        return [(x, x.held) for x in self._sequences if x.held]

    def _live(self) -> list[Prefix]:
        return [x.held for x in self._sequences if x.held]

    def _due(self, sequence: Sequence, held: Prefix, stop: int) -> int:
        """How many tokens lie before `stop`, or before the next snapshot."""
        return min([stop, *(mark for mark in sequence.marks if mark > held.length)]) - held.length

    def _draft(self, sequence: Sequence, most: int) -> list[int]:
        """A guess takes no new page, and no row past the answer's limit."""
        held, known = sequence.held, len(sequence.ids)
        assert held
        most = min(most, sequence.stop - known - 1, len(held.pages) * PAGE - known)
        if known <= self._rope.turning_point:
            most = min(most, self._rope.turning_point - known)
        if not sequence.drafter or most < 1 or held.length < known - 1:
            return []
        return sequence.drafter.propose(sequence.ids, most)

    def _part(self, sequence: Sequence, count: int, drafts: list[int], others: list[Part]) -> Part:
        held, after = sequence.held, 1
        assert held
        start, ids = held.length, sequence.ids[held.length : held.length + count] + drafts
        if self.prefixes.slots:
            taken = [x.slot for x in self._live()] + [part.entry.after for part in others]
            after = self.prefixes.free_slot(taken)
        pages = held.pages[: ceil_div(start + len(ids), PAGE)]
        before = held.slot if self.prefixes.slots else 0
        entry = Entry(start, len(ids), pages, start < sequence.prompt, before, after)
        draws = sequence.limit and start + count == len(sequence.ids)
        wanted = count if sequence.watch else 1 + len(drafts) if draws else 0
        copy = None if held.borrowed is None else (held.borrowed, pages[start // PAGE])
        twins = self.prefixes.windows.twins if self.prefixes.windows else {}
        return Part(sequence, entry, ids, len(drafts), wanted, copy, twins)

    def _owner(self, sequence: Sequence) -> object:
        """That of its prefixes. With some kinds of RoPE, keys depend on the prompt's length."""
        return sequence.owner, self._rope.stretch(sequence.prompt)

    def _had_better_wait(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute a good part of this one's prompt."""
        return any(
            held.owner == self._owner(sequence)
            and held.length + _WORTH_WAITING <= other.prompt
            and held.length + _WORTH_WAITING <= shared_length(other.ids, sequence.ids)
            for other, held in self._running()
        )

    def _shared(self, sequence: Sequence, prefix: Prefix) -> int:
        """How many of a prefix's tokens are what this sequence would compute."""
        if prefix.owner != self._owner(sequence) or prefix.borrowed is not None:
            return 0
        trusted = prefix.length
        if sequence.is_exact and prefix.author is not sequence.ticket:
            trusted = min(trusted, prefix.exact, sequence.prompt)
        shared = shared_length(prefix.ids, sequence.ids)
        if shared < min(sequence.least_shared, prefix.length - _TURN_END):
            return 0
        return min(shared, trusted, sequence.reusable)

    def _start(self, sequence: Sequence) -> bool:
        """Starts it from the longest prefix that serves, unless it would crowd out another."""
        prefixes, running = self.prefixes, self._running()
        busy = [held for x, held in running if x.is_wanted]
        if len(busy) >= self._most:
            return False
        shared = {x: self._shared(sequence, x) for x in (*self._live(), *prefixes.kept)}
        usable = {x: prefixes.usable(x, n) for x, n in shared.items()}
        usable = {Prefix(None, []): 0} | {x: n for x, n in usable.items() if n}
        source = max(usable, key=lambda x: (usable[x], min(x.exact, usable[x]), x.length > 0))
        length, whole = usable[source], usable[source] // PAGE
        pages = {page for x in busy for page in (*x.pages, x.borrowed)} | {*source.pages[:whole]}
        needed = len(pages - {None}) + ceil_div(len(sequence.ids), PAGE) - whole
        if busy and needed > prefixes.capacity:
            return False
        lengths = [*(len(x.ids) for x in busy), len(sequence.ids)]
        if busy and prefixes.windows and not prefixes.windows.has_room(lengths):
            return False

        exact = sequence.prompt if length <= source.exact else min(source.exact, sequence.prompt)
        held = Prefix(self._owner(sequence), sequence.ids, length, exact, source.pages[:whole])
        held.anchors = (max(shared.values(), default=0), sequence.prompt, sequence.lasting or 0)
        held.slot = source.slot if length else 0
        held.borrowed = source.pages[whole] if length % PAGE else None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = length
            if prefixes.slots and not sequence.is_private and not sequence.marks:
                # Prompts are apt to part where they just did, as they do after a system prompt.
                lasting = min(sequence.lasting or sequence.reusable, sequence.reusable)
                sequence.marks = {max(shared.values(), default=0), lasting}
        sequence.held = held
        if source.author is sequence.ticket:
            prefixes.kept.remove(source)
        elif length and source in prefixes.kept:
            prefixes.keep(source)
        if len(running) >= self._most:
            self._release(next((x for x, other in running if other not in busy), sequence))
        if length == sequence.stop:
            sequence.is_over = True
        else:
            self._provide(sequence)
        return True

    def _provide(self, sequence: Sequence) -> bool:
        """Finds pages for all of its tokens. Says whether it has them, or else must wait."""
        prefixes = self.prefixes
        while (held := sequence.held) and len(held.pages) * PAGE < len(sequence.ids):
            live, lacks_last = self._live(), len(held.pages) == held.length // PAGE
            if held.borrowed is not None and lacks_last and prefixes.may_write(held, live):
                held.pages, held.borrowed = [*held.pages, held.borrowed], None
            elif (page := prefixes.free_page(live)) is not None:
                held.pages.append(page)
            elif not (
                prefixes.evict(live)
                or self._displace(sequence)
                or self._exceed(sequence, prefixes.new_page)
            ):
                return False
        windows = prefixes.windows
        while held and windows and not windows.provide(held, self._live(), prefixes.kept):
            if not self._displace(sequence) and not self._exceed(sequence, windows.add_page):
                return False
        return held is not None

    def _exceed(self, sequence: Sequence, take_page: Callable[[], object]) -> bool:
        """A sequence that runs alone goes beyond the budget. Says whether it has."""
        if len(self._live()) > 1:
            return False
        try:
            take_page()
        except OutOfMemoryError as error:
            sequence.fail(error)
            return False
        return True

    def _displace(self, sequence: Sequence) -> bool:
        """Makes another sequence wait, if one is unread or younger."""
        running = [x for x, _ in self._running()]
        unread = [x for x in running if not x.is_wanted and x is not sequence]
        if victims := unread or running[running.index(sequence) + 1 :]:
            self._release(victims[-1])
        return bool(victims)

    def _release(self, sequence: Sequence) -> None:
        """What it has computed becomes a kept prefix, if anybody can use that."""
        held, sequence.held = sequence.held, None
        if not held or held.borrowed is not None or sequence.has_failed:
            return
        prefix = held.cut(held.length)
        if not sequence.is_over:
            self.prefixes.keep(replace(prefix, author=sequence.ticket))
        elif not sequence.is_private:
            length = prefix.exact if sequence.is_exact else prefix.length
            if length == prefix.length or not self.prefixes.slots:
                self.prefixes.keep(prefix.cut(length))
