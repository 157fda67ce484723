/* The forward pass of causal_conv.c, for the kernels that begin with it. */
#pragma once

#include "kernels/common.h"

typedef struct {
    const float *x, *weight, *history;
    float *out;
    int64_t x_stride, batch, tokens, channels, taps;
} convolution;

#define convolve PM_NAME(pm_convolve)

/* Returns 0 or -EINVAL. */
int convolve(const convolution *c);
