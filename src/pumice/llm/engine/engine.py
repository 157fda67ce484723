"""Steps the sequences of one model. Whoever waits for a token makes the steps, for all of them."""

import sys
import threading
from collections.abc import Generator

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Floats
from pumice.llm.engine.prefixes import Prefixes
from pumice.llm.engine.runner import Runner
from pumice.llm.engine.scheduler import Part, Scheduler
from pumice.llm.engine.sequence import Progress, Sequence
from pumice.llm.engine.windows import Windows

FEWEST_STATES = 6
"""Of a recurrent model, whatever the budget: the empty one, two for a sequence, and snapshots."""


class Engine:
    """`budget` is the bytes for pages and recurrent states. Those of the states are half of it.

    So are the pages of layers with a sliding window, if the model also has other layers.
    """

    def __init__(self, runner: Runner, budget: int) -> None:
        self.runner, geometry, slots, windows = runner, runner.network.geometry, 0, None
        pool, recent = runner.pool, runner.recent
        if geometry.state_size:
            budget //= 2
            slots = min(max(FEWEST_STATES, budget // (4 * geometry.state_size)), 128)
        if recent:
            budget //= 2 if pool else 1
            pages = budget // recent.geometry.page_bytes
            windows = Windows(runner.network.window, pages, recent.grow)
        if pool:
            self.prefixes = Prefixes(budget // pool.geometry.page_bytes, slots, pool.grow, windows)
        else:  # its pages are only numbers, for the windows' sake
            self.prefixes = Prefixes(sys.maxsize, slots, lambda count: None, windows)
        self._scheduler = Scheduler(self.prefixes, runner.network.config.rope)
        self._stepped = threading.Condition()
        self._stepper: object = None

    @property
    def is_recurrent(self) -> bool:
        return bool(self.prefixes.slots)

    def step(self) -> None:
        """Makes one decoding run and reads one chunk of a prompt, or waits while a thread does.

        A step that starts a sequence does nothing else, so its reader hears of that first.
        """
        me = object()
        try:
            with self._stepped:
                if self._stepper:
                    self._stepped.wait()
                    return
                self._stepper = me
            if not self._scheduler.admit():
                self._run(self._scheduler.decoding(lambda: self.runner.widths))
                self._run(self._scheduler.prompt())
        except Exception as error:  # the device is closed or lost
            self._scheduler.fail(error)
        finally:
            if self._stepper is me:
                with self._stepped:
                    self._stepper = None
                    self._stepped.notify_all()

    def follow(
        self, sequence: Sequence, progress: Progress | None = None
    ) -> Generator[int | None, None, None]:
        """Adds a sequence, and yields its new tokens. It yields None where it needs a `step`."""
        told, computed = -1, 0
        try:
            self._scheduler.add(sequence)
            while True:
                is_over, held, cached = sequence.is_over, sequence.held, sequence.cached_tokens
                has_token = sequence.read < len(sequence.ids)
                if progress and cached is not None and not sequence.has_failed:
                    computed = max(computed, held.length if held else 0, cached)
                    done = sequence.prompt if has_token else min(computed, sequence.prompt)
                    if done > told and (has_token or done < sequence.prompt):
                        progress((told := done) - cached, sequence.prompt - cached)
                if has_token:
                    sequence.read += 1
                    yield sequence.ids[sequence.read - 1]
                elif not is_over:
                    yield None
                elif sequence.error:
                    raise sequence.error
                else:
                    return
        finally:
            # The traceback holds this frame, so the error would keep the model alive in a cycle.
            sequence.is_over, sequence.error = True, None

    def finish(self, sequence: Sequence, progress: Progress | None = None) -> list[int]:
        """Steps until a sequence has ended, and returns its new tokens."""
        tokens, found = self.follow(sequence, progress), []
        try:
            for token in tokens:
                if token is None:
                    self.step()
                else:
                    found.append(token)
        finally:
            tokens.close()
        return found

    def prefill(self, ids: list[int], progress: Progress | None = None) -> tuple[Floats, int]:
        """The logits of the token after a prompt, and how much of it came from the cache."""
        return self._logits_after(Sequence(list(ids), len(ids), 1), progress)

    def decode(self, ids: list[int]) -> Floats:
        """The logits of the token after `ids`, whose last is computed as a decoded token."""
        return self._logits_after(Sequence(list(ids), len(ids) - 1, 1, is_exact=False))[0]

    def all_logits(self, ids: list[int]) -> Floats:
        """The logits after each of `ids`, from an empty context."""
        logits = np.empty((len(ids), self.runner.network.config.vocab_size), np.float32)

        def watch(start: int, rows: Floats) -> None:
            logits[start : start + len(rows)] = rows

        self.finish(Sequence(ids, len(ids), watch=watch, is_private=True))
        return logits

    def read_ahead(self, ids: list[int], owner: object, progress: Progress) -> None:
        """Computes `ids` for a later prompt that starts with them."""
        self.finish(Sequence(ids, len(ids), owner=owner), progress)

    def warm_up(self) -> None:
        """Compiles and runs the decoding step."""
        self.finish(Sequence([0], 0, 1, is_private=True))

    def check(self) -> None:
        """Raises if even the shortest answer would fail."""
        self.finish(Sequence([0], 1, 2, lambda logits: 0, is_private=True))

    def forget(self) -> None:
        """Empties the cache, for a measurement. No other thread may be using the model."""
        self._scheduler.admit()
        self.prefixes.kept = []

    def _logits_after(
        self, sequence: Sequence, progress: Progress | None = None
    ) -> tuple[Floats, int]:
        seen: list[Floats] = []

        def draw(logits: Floats) -> int:
            seen.append(logits)
            return 0

        sequence.draw = draw
        self.finish(sequence, progress)
        return seen[0], sequence.cached_tokens or 0

    def _run(self, parts: list[Part]) -> None:
        """A failed run changes nothing. Only a sequence that also fails alone gets the error."""
        try:
            results = self.runner.run(parts) if parts else []
        except Exception as error:
            if len(parts) == 1 and not parts[0].drafted:
                parts[0].sequence.fail(error)
                return
        else:
            for part, logits in zip(parts, results, strict=True):
                self._take(part, logits)
            return
        for part in parts:
            self._run([part.without_drafts()])

    def _take(self, part: Part, logits: Floats) -> None:
        sequence = part.sequence
        try:
            if sequence.watch:
                sequence.watch(part.entry.start, _checked(logits))
            is_last = not sequence.watch and _draw(part, logits)
            self._scheduler.commit(part)
            if is_last:
                sequence.is_over = True
        except Exception as error:
            sequence.fail(error)
        except BaseException:
            sequence.fail(ModelError("The answer was interrupted while a token was being drawn."))
            raise


def _draw(part: Part, logits: Floats) -> bool:
    """Draws tokens for as long as they equal the drafted ones. Says if the answer has ended."""
    sequence, drafts = part.sequence, part.ids[len(part.ids) - part.drafted :]
    for index, row in enumerate(logits):
        sequence.ids.append(token := sequence.draw(_checked(row)))
        if token in sequence.end_ids or len(sequence.ids) == sequence.stop:
            return True
        if [token] != drafts[index : index + 1]:
            if sequence.drafter and drafts:
                sequence.drafter.judge(len(drafts), index)
            break
    return False


def _checked(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise ModelError(
            "The model gave non-finite logits. Its weights are probably damaged: "
            "check them with 'pumice verify', or download them again."
        )
    return logits
