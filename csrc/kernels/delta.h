/* The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a chunk of tokens at a time.
 *
 * A head's state S is [key_dim, value_dim]. With q and k of unit length, a token does
 *
 *     S *= exp(g);   u = beta (v - k S);   S += k' u;   out = q S / sqrt(key_dim)
 *
 * where ' transposes. Let D[i][j] be the decay from token j to token i, start[i] that from the
 * state before the chunk to token i, and end[j] that from token j to the last. Then a chunk is
 *
 *     A = beta D (K K'), below the diagonal      U = (I + A)^-1 beta (V - start K S)
 *     P = D (Q K'), on and below it              out = start Q S + P U
 *                                                S = start[last] S + (end K)' U
 *
 * Every decay is a product of factors up to 1, and none is divided by, so none overflows.
 */
#pragma once

#include "kernels/dense.h"

enum { CHUNK = 32, SPAN_CHUNKS = 4, SPAN_TOKENS = SPAN_CHUNKS * CHUNK };

/* A row of `qkv` has the queries, the keys and then the values of all heads. Each key head serves
 * heads / key_heads neighbours. `g` and `beta` are [batch, tokens, heads], and states are
 * [batch, heads, key_dim, value_dim]. No initial state means zeros. */
typedef struct {
    const float *qkv, *g, *beta, *initial;
    int64_t tokens, key_heads, heads, key_dim, value_dim;
} delta_inputs;

/* Offsets, in floats, of one head's data from a token on. */
typedef struct {
    int64_t count; /* of tokens, up to CHUNK */
    int64_t q, k, v, qkv_pitch;
    int64_t gate, out, out_pitch, state;
} delta_place;

/* Tokens past the end are zeros that decay nothing. */
typedef struct {
    float beta[CHUNK], start[CHUNK], end[CHUNK];
    float q_factors[CHUNK], k_factors[CHUNK]; /* which normalised them */
    dense q, k, v, k_t, decay, overlap /* D (K K') */, inverse /* (I + A)^-1 */;
    dense u, state;
    dense keys, keys_t, values, square; /* spare room, named after its shape */
} delta_chunk;

INLINE float key_factor(const float *k, int64_t key_dim) {
    return 1 / sqrtf(dot(k, k, key_dim) + 1e-6f);
}

INLINE float query_factor(const float *q, int64_t key_dim) {
    return key_factor(q, key_dim) / sqrtf(key_dim);
}

/* The forward pass can leave a trail for the backward one. For each head and each span of tokens,
 * that is the state before the span and then the span's U: [key_dim + SPAN_TOKENS, value_dim]. */
INLINE int64_t trail_state(const delta_inputs *in, int64_t index, int64_t token) {
    const int64_t span = index * divide_up(in->tokens, SPAN_TOKENS) + token / SPAN_TOKENS;
    return span * (in->key_dim + SPAN_TOKENS) * in->value_dim;
}

INLINE int64_t trail_u(const delta_inputs *in, int64_t index, int64_t token) {
    return trail_state(in, index, token) + (in->key_dim + token % SPAN_TOKENS) * in->value_dim;
}

#define delta_forward PM_NAME(pm_delta_forward)
#define delta_by_steps PM_NAME(pm_delta_by_steps)
#define delta_valid PM_NAME(pm_delta_valid)
#define delta_locate PM_NAME(pm_delta_locate)
#define delta_take PM_NAME(pm_delta_take)
#define delta_load PM_NAME(pm_delta_load)
#define delta_load_keys PM_NAME(pm_delta_load_keys)
#define delta_scores PM_NAME(pm_delta_scores)
#define delta_advance PM_NAME(pm_delta_advance)

/* All heads of a batch. Going by steps needs an initial state. Returns 0 or a negated errno. */
int delta_forward(const delta_inputs *in, int64_t batch, bool by_steps, float *out, float *final);
int delta_by_steps(const delta_inputs *in, int64_t index, float *out, float *final);

bool delta_valid(const delta_inputs *in);

/* `index` counts the heads of the whole batch. */
delta_place delta_locate(const delta_inputs *in, int64_t index, int64_t token);

void delta_take(delta_chunk *c, dense_pool *pool, const delta_inputs *in);

/* Fills in all that doesn't depend on the state. */
void delta_load(delta_chunk *c, const delta_inputs *in, const delta_place *at);

/* Only what `delta_advance` needs of that. */
void delta_load_keys(delta_chunk *c, const delta_inputs *in, const delta_place *at);

/* Stores P, and returns it. */
dense delta_scores(dense out, const delta_chunk *c);

/* Moves the state past the chunk. */
void delta_advance(delta_chunk *c);
