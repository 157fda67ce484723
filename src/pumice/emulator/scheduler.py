"""The cores' queues. Nothing runs by itself: whoever waits moves the cores on, a task at a time.

So strict mode can start a job as late as a board might, and it picks the next core at random.
"""

import errno
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence

from pumice.emulator.faults import Fate
from pumice.emulator.job import Job
from pumice.emulator.kernel import IoctlError, Kernel
from pumice.emulator.npu.core import Core
from pumice.errors import PumiceError


class Scheduler:
    """Call its methods under the kernel's lock, `wait` and `run` aside, which take it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        settings = kernel.settings
        driver = settings.driver.removesuffix("-patched")
        self._cores = [
            Core(
                index,
                driver=driver,
                foreign=settings.foreign,
                warn=kernel.note,
                strict=settings.strict,
            )
            for index in range(settings.cores)
        ]
        self.queues: list[deque[Job]] = [deque() for _ in self._cores]
        self.stuck: set[int] = set()
        """Cores that hold a hung job, which nobody waits for and so nobody removes."""
        self.nanoseconds = [0] * settings.cores
        self._running: set[int] = set()
        self._recent: deque[int] = deque(maxlen=settings.cores)
        self._random = random.Random(0)

    def in_flight(self) -> Iterator[Job]:
        return iter([job for queue in self.queues for job in queue])

    def least_busy(self, preferred: int) -> int:
        """A core with the fewest jobs. Strict mode varies which, as nothing may rely on it."""
        fewest = min(map(len, self.queues))
        choices = [core for core, queue in enumerate(self.queues) if len(queue) == fewest]
        if self._kernel.settings.strict and not self._kernel.settings.foreign:
            return self._random.choice(choices)
        return preferred if preferred in choices else choices[0]

    def enqueue(self, job: Job) -> None:
        self.queues[job.core].append(job)
        self._recent.append(job.core)

    def wait(self, jobs: Sequence[Job]) -> None:
        """Returns when the jobs are done, or can't be."""
        while True:
            with self._kernel.lock:
                if all(job.done for job in jobs) or not self.step():
                    return
            if self._kernel.settings.strict:
                time.sleep(0)  # lets other threads submit and sync in mid-job

    def run(self, jobs: Sequence[Job]) -> None:
        """Waits, and leaves none of the jobs queued, even if it is interrupted."""
        try:
            self.wait(jobs)
        finally:
            with self._kernel.lock:
                for job in jobs:
                    self.end(job, IoctlError(errno.EINVAL))

    def step(self) -> bool:
        """Runs one task on some core. Returns False if none can move."""
        ready = [queue[0] for queue in self.queues if queue and self._can_run(queue[0])]
        if not ready:
            return False
        self.advance(self._random.choice(ready))
        return True

    def _can_run(self, job: Job) -> bool:
        # A core is running when a finalizer makes an ioctl in the middle of its task.
        if job.core in self.stuck or job.core in self._running:
            return False
        return all(peer.done or self.queues[peer.core][0] is peer for peer in job.group)

    def advance(self, job: Job) -> None:
        """Runs the next task of the job at the head of its queue."""
        if job.fate and job.tasks >= job.head_start:
            self._finish(job)
            return
        if job.steps is None:
            # One thread submits for all cores in turn, so the last few jobs count as concurrent.
            busy = len({*self._recent, *(other.core for other in self.in_flight())})
            job.steps = job.run(self._cores[job.core], busy)
        self._running.add(job.core)
        try:
            next(job.steps)
        except StopIteration:
            self._finish(job)
        except IoctlError as refusal:
            self.end(job, refusal)
        except PumiceError as error:
            self.end(job, self._kernel.refusal(errno.ETIMEDOUT, error))
        except BaseException:
            self.end(job, IoctlError(errno.EIO))
            raise
        finally:
            self._running.discard(job.core)

    def _finish(self, job: Job) -> None:
        """Ends a job as its fate says, which without one is well."""
        if job.fate is Fate.RESET:
            self.reset()
        else:
            self.end(job, IoctlError(errno.ETIMEDOUT) if job.fate is Fate.TIMEOUT else None)

    def end(self, job: Job, failure: IoctlError | None) -> None:
        """Takes a job off its queue. A failure resets the core that it has run on."""
        if job in self.queues[job.core]:
            self.queues[job.core].remove(job)
        if job.done:
            return
        job.done, job.failure = True, failure
        self._kernel.counts.update(tasks=job.tasks, macs=job.macs)
        self.nanoseconds[job.core] += round(job.seconds * 1e9)
        if failure and (job.steps or job.fate):
            self._cores[job.core].reset()
        job.steps = None
        try:
            job.settle_caches()
        except IoctlError as refusal:
            # Unsynced commands fail in all sorts of ways, so the missing sync is the better news.
            job.failure = refusal

    def reset(self) -> None:
        """Resets every core, which fails the jobs that are on them."""
        for core, queue in zip(self._cores, self.queues, strict=True):
            if queue:
                self.end(queue[0], IoctlError(errno.EINVAL))
            core.reset()
