/* Sums that wait in the NPU's pieces until the next product reads them. */
#pragma once

#include "kernels/common.h"

#define gather_block PM_NAME(pm_gather_block)

/* The arguments of a `gather` that waits, and its first row. A list of them ends with a null. */
typedef struct {
    const void *gather;
    int64_t row;
} pm_sums;

/* Gives up to 32 rows, from `column` on, as the floats that `gather` would have written. */
void gather_block(const pm_sums *sums, int64_t row, int64_t rows, int64_t column, int64_t columns,
                  void *out, int64_t pitch);
