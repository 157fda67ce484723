"""The slow route of a float product whose operands span more than fp16 can hold.

The CPU cuts each row of A and each column of B into bands of magnitudes that fp16 does hold. A
pass multiplies one band of A by one band of B, on the device that made the product, and the passes
are added up. Few products ever need this, so its steps are built when a check first asks for them.
"""

from collections.abc import Callable

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.builder import Builder
from pumice.compiler.view import View
from pumice.errors import OutOfMemoryError
from pumice.graph.leaves import Memory
from pumice.graph.node import Tensor
from pumice.host.call import Call
from pumice.host.program import Each, MissingStepsError, Program, Step


class Passes(Each):
    """`shape` is M, K and N. `lower` adds the steps of a product that needs no check."""

    is_rare = True

    def __init__(
        self,
        backend: Backend,
        shape: tuple[int, int, int],
        lower: Callable[[Builder, Tensor], View],
    ) -> None:
        self._backend, self._shape, self._lower = backend, shape, lower
        self.state = np.zeros(5, np.int64)
        """A `pass_state` of `csrc/kernels/check.c`."""
        super().__init__(self.state)

    def follow(self, steps: list[Step]) -> None:
        """Makes the passes follow the last step, which is a check."""
        assert isinstance(steps[-1], Call)
        steps[-1].explain = lambda _: OutOfMemoryError("no memory to check a product")
        steps.append(self)

    def error(self, result: int) -> Exception:
        return MissingStepsError(self._build)

    def _build(self) -> None:
        rows, depth, columns = self._shape
        # These steps run in the middle of a program, so they keep off its scratch.
        builder = Builder(self._backend, pool="passes")
        a_band = builder.temporary((rows, depth), np.float32)
        b_band = builder.temporary((columns, depth), np.float32).transpose()
        a, b = (Tensor(Memory(), band.shape, band.dtype) for band in (a_band, b_band))
        builder.views |= {a: a_band, b: b_band}
        builder.call("take_bands", passes=self.state, a=a_band.address, b=b_band.address)
        part = self._lower(builder, a @ b)
        builder.call("add_pass", passes=self.state, part=part.address)
        self.bodies.extend([Program(builder.steps, keep=builder.kept)])
