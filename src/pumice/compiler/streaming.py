"""Which matmul tasks may stream their weights.

Weights stream when they don't all fit their banks of the convolution buffer. That hangs a board at
some depths, and nobody knows the rule. So a task streams only at a depth that a source has streamed
in its type. At any other depth it takes no more columns than fit.
"""

from pumice.compiler.tasks.matmul import Matrix
from pumice.host.sizes import ceil_div
from pumice.isa.geometry import BANK_BYTES, BANKS, ENTRY_BYTES
from pumice.isa.rules.streaming import has_streamed


def most_columns(a: Matrix, wanted: int) -> int:
    """How many of `wanted` columns one task may take, if `a` is its input.

    An answer below `wanted` is a whole number of groups. It is at least one group if the rows
    respect `rows_that_fit`.
    """
    if has_streamed(a.precision, a.columns):
        return wanted
    width, height = a.size
    line_bytes = ENTRY_BYTES * ceil_div(width * a.row_bytes, ENTRY_BYTES)
    weight_banks = BANKS - ceil_div(height * line_bytes, BANK_BYTES)
    fitting = weight_banks * BANK_BYTES // a.row_bytes
    return wanted if wanted <= fitting else fitting - fitting % a.precision.group
