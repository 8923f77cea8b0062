/* A 2-D filter of `taps` by `taps` weights, with h by w outputs. A tile is ROWS rows by NV vectors
 * of VL floats. Tiles go down strips of STRIP tiles' width. The last tile of a row overlaps the
 * one before it if OVERLAP is 1. Otherwise the rest of the row is computed one by one. */
#define WIDTH (NV * VL)
#define MIN(x, y) ((x) < (y) ? (x) : (y))
typedef float vec __attribute__((vector_size(4 * VL), aligned(4), may_alias));

void kernel(float *out, const float *in, const float *weights, long h, long w, long taps) {
    long stride = w + taps - 1;
    long covered = OVERLAP && w >= WIDTH ? w : w / WIDTH * WIDTH;
    for (long strip = 0; strip < covered; strip += STRIP * WIDTH)
        for (long top = 0; top < h; top += ROWS)
            for (long left = strip; left < MIN(covered, strip + STRIP * WIDTH); left += WIDTH) {
                long y = MIN(top, h - ROWS), x = MIN(left, w - WIDTH);
                vec sum[ROWS][NV] = {0};
                for (long dy = 0; dy < taps; dy++)
                    for (long dx = 0; dx < taps; dx++)
#pragma GCC unroll 8
                        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
                            for (int v = 0; v < NV; v++)
                                sum[i][v] += weights[dy * taps + dx] *
                                             ((const vec *)(in + (y + i + dy) * stride + x + dx))[v];
#pragma GCC unroll 8
                for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
                    for (int v = 0; v < NV; v++) ((vec *)(out + (y + i) * w + x))[v] = sum[i][v];
            }
    for (long y = 0; y < h; y++)
        for (long x = covered; x < w; x++) {
            float sum = 0;
            for (long dy = 0; dy < taps; dy++)
                for (long dx = 0; dx < taps; dx++)
                    sum += weights[dy * taps + dx] * in[(y + dy) * stride + x + dx];
            out[y * w + x] = sum;
        }
}
