"""One small known job for each core, which shows after a fault whether the NPU still works.

It is built when a device opens, in memory of its own, so that it needs none later and leaves the
scratch of the failed program alone. Each core's product is that of the self-test's first probe.
"""

import numpy as np

from pumice.compiler.builder import table
from pumice.compiler.families import Form
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import Matrix, matmul_task
from pumice.driver.base import Role
from pumice.driver.kernel import Driver
from pumice.errors import FaultError
from pumice.host.call import Call
from pumice.host.executor import Executor
from pumice.host.program import Post, Program, Wait
from pumice.host.types import Precision

_ROWS, _SIDE = 4, 64
_PRECISIONS = (Precision.FLOAT16, Precision.INT8, Precision.BFLOAT16)


class KnownProduct:
    """Of small positive integers, so that it is exact and no sum is zero."""

    def __init__(self, driver: Driver, core: int, form: Form) -> None:
        self.core = core
        a = Matrix(form.precision, _ROWS, _SIDE, form.input_layout)
        c = Matrix(form.output, _ROWS, _SIDE, form.output_layout)
        counting = np.arange((_ROWS + _SIDE) * _SIDE)
        values = (1 + counting**2 % 61 % 7).astype(form.precision.dtype).view(np.uint8)
        self.operands = operands = driver.allocate(values.size, driver.window(core), Role.INPUT)
        operands.data[:] = values
        self.output = driver.allocate(c.nbytes, driver.window(core), Role.OUTPUT)
        self.expected = np.zeros(c.nbytes, np.uint8)
        Call(
            "gemm",
            precision=a.precision,
            features=table([a.piece(operands.address)]),
            weights=operands.address + a.nbytes,
            rows=_ROWS,
            depth=_SIDE,
            columns=_SIDE,
            out=table([c.piece(self.expected.ctypes.data)]),
        ).run()
        task = matmul_task(
            a,
            c,
            driver.name,
            features=operands.iova,
            weights=operands.iova + a.nbytes,
            output=self.output.iova,
        )
        result = self.output.span()
        job = driver.job(core, [task], reads=[operands], writes=[self.output], results=[result])
        clear = Call("fill_bytes", out=self.output.address, size=c.nbytes)
        self.preparation = [clear, *driver.flush(result), *driver.flush(operands.span())]
        self.post = Post(core, Program(job.calls, keep=job))


class Canary:
    def __init__(self, driver: Driver, target: Target, executor: Executor) -> None:
        forms = [form for precision in _PRECISIONS for form in target.forms(precision)]
        self._executor = executor
        self._products = [
            KnownProduct(driver, core, form) for form in forms[:1] for core in driver.cores
        ]
        # All start at once, since rocket gives a lone job any core that it likes.
        steps = [call for product in self._products for call in product.preparation]
        posts = [product.post for product in self._products]
        self._program = Program([*steps, *posts, *(Wait(post.core) for post in posts)])

    def check(self) -> None:
        """Raises `FaultError` unless every core gives the right result."""
        if not self._products:
            raise FaultError("no matmul has passed this board's self-test")
        self._executor.run(self._program)
        for product in self._products:
            if not np.array_equal(product.output.data, product.expected):
                raise FaultError(f"core {product.core} gave a wrong result")
