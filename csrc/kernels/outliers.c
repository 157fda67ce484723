/* Keeps the outliers of keys, and takes their rounding errors out of scores. See pages.h.
 *
 * A score's correction depends on its own query and token alone, so it is the same however the
 * tokens were split into runs.
 */
#include "kernels/encode.h"
#include "kernels/pages.h"

/* An error of a score that is left as it is. It changes a token's weight by 0.2%. */
static const float NEGLIGIBLE = 0x1p-9f;

INLINE vf rounded(vf v) {
    uint16_t halves[LANES];
    vstore_f16(halves, v);
    return vload_f16(halves);
}

static void start_dimension(page_notes *notes, int64_t dim) {
    if (!notes->has_outliers) memset(notes->largest, 0, sizeof notes->largest);
    notes->has_outliers = true;
    notes->worst[dim] = 0;
    memset(notes->outliers[dim], 0, sizeof notes->outliers[dim]);
}

void note_outliers(const pm_page *page, int64_t token, const float *key, const float *reach,
                   int64_t head_dim, float factor) {
    page_notes *notes = page->notes;
    const float scale = page->scales[token], size = fabsf(factor);
    /* Later queries are unknown. Rotary positions can bring a large element to this dimension. */
    const float anywhere = magnitude(SCALE, reach, head_dim) / 8;
    EACH_VECTOR(head_dim, {
        const vf k = vabs(vget(key + i, n)), q = vget(reach + i, n);
        const vf scaled = vget(key + i, n) / scale, error = vabs(scaled - rounded(scaled)) * scale;
        const vf other = vmax(vmax(k, q), vsplat(anywhere));
        const vi kept = (k * other * size > OUTLYING_TERM) | (error * q * size > 2 * NEGLIGIBLE);
        const vi wanted = kept & (scaled == scaled);
        const vi used = notes->has_outliers ? vget(notes->largest + i, n) > 0 : (vi){0};
        for (int lane = 0; vany(wanted | used) && lane < n; lane++) {
            const int64_t dim = i + lane;
            if (wanted[lane] && !used[lane]) start_dimension(notes, dim);
            if (wanted[lane] || used[lane])
                notes->outliers[dim][token] = wanted[lane] ? scaled[lane] : 0;
            if (!wanted[lane]) continue;
            if (k[lane] > notes->largest[dim]) notes->largest[dim] = k[lane];
            if (error[lane] > notes->worst[dim]) notes->worst[dim] = error[lane];
        }
    });
}

/* q k - (q - q_error)(k - k_error) is q k_error + q_error (k - k_error). */
static void mend_dimension(const float *outliers, const float *scales, int64_t count, float q,
                           float q_error, float factor, float *scores) {
    for (int64_t i = 0; i < count; i += LANES) {
        const vf k = vload(outliers + i), held = rounded(k);
        const vf lost = vfma(k - held, vsplat(q), held * q_error);
        const vi shows = vabs(lost * (vload(scales + i) * factor)) > NEGLIGIBLE;
        vstore(scores + i, vload(scores + i) + (vf)((vi)lost & shows));
    }
}

void mend_scores(const pm_page *page, int64_t token, int64_t count, const float *q, float q_scale,
                 int64_t head_dim, float factor, float *scores) {
    const page_notes *notes = page->notes;
    if (q_scale) factor *= q_scale;
    EACH_VECTOR(head_dim, {
        const vf largest = vget(notes->largest + i, n);
        if (vany(largest > 0)) {
            const vf v = q_scale ? vget(q + i, n) / q_scale : vget(q + i, n);
            const vf error = q_scale ? v - rounded(v) : (vf){0};
            /* A little above the most that `mend_dimension` can find. */
            const vf most = vabs(v) * vget(notes->worst + i, n) + vabs(error) * largest;
            const vi shows = (largest > 0) & (most * (1.01f * fabsf(factor)) > NEGLIGIBLE);
            for (int lane = 0; vany(shows) && lane < n; lane++)
                if (shows[lane])
                    mend_dimension(notes->outliers[i + lane] + token, page->scales + token, count,
                                   v[lane], error[lane], factor, scores);
        }
    });
}
