"""Observes what the MAC array makes of NaN and infinity.

Boards are reported to give finite junk, so the compiler never relies on the answer. The report
carries it so that the emulator can be made to give the same.
"""

import numpy as np

from pumice.compiler.backend import Backend
from pumice.host.program import Wait
from pumice.host.types import Precision
from pumice.runtime.canary import KnownProduct

FAMILIES = {"matmul.float16": Precision.FLOAT16, "matmul.bfloat16": Precision.BFLOAT16}


def observe(backend: Backend, family: str) -> dict[str, str]:
    """The first sum of a small product of positive integers whose first operand is not finite."""
    assert backend.driver
    precision = FAMILIES[family]
    form = backend.target.forms(precision)[0]
    product = KnownProduct(backend.driver, backend.target.cores[0], form)
    found = {}
    for value in (np.nan, np.inf, -np.inf):
        product.operands.data.view(precision.dtype)[0] = value
        backend.run([*product.preparation, product.post, Wait(product.core)])
        found[f"{family} of {value}"] = str(product.output.data.view(np.float32)[0])
    return found
