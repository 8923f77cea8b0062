/* C = A B, row-major. A tile is MR rows by NV vectors of VL floats, and KC deep.
 * B is packed into panels if PACK is 1. Otherwise only its last, partial panel is. */
#include <string.h>

#define NR (NV * VL)
#define MIN(x, y) ((x) < (y) ? (x) : (y))
typedef float vec __attribute__((vector_size(4 * VL), aligned(4), may_alias));

void kernel(float *c, const float *a, const float *b, long m, long n, long k) {
    float packed[KC * NR] __attribute__((aligned(64)));
    memset(c, 0, m * n * sizeof(float));
    for (long p0 = 0; p0 < k; p0 += KC)
        for (long j0 = 0; j0 < n; j0 += NR) {
            long depth = MIN(KC, k - p0), width = MIN(NR, n - j0), stride = n;
            const float *panel = b + p0 * n + j0;
            if (PACK || width < NR) {
                for (long p = 0; p < depth; p++)
                    if (width == NR)
                        memcpy(packed + p * NR, panel + p * n, NR * sizeof(float));
                    else {
                        memset(packed + p * NR, 0, NR * sizeof(float));
                        memcpy(packed + p * NR, panel + p * n, width * sizeof(float));
                    }
                panel = packed, stride = NR;
            }
            for (long i0 = 0; i0 < m; i0 += MR) {
                vec sum[MR][NV] = {0};
                for (long p = 0; p < depth; p++)
#pragma GCC unroll 8
                    for (int i = 0; i < MR; i++)
#pragma GCC unroll 4
                        for (int v = 0; v < NV; v++)
                            sum[i][v] += a[MIN(i0 + i, m - 1) * k + p0 + p] *
                                         ((const vec *)(panel + p * stride))[v];
                vec done[MR][NV];
#pragma GCC unroll 8
                for (int i = 0; i < MR; i++)
#pragma GCC unroll 4
                    for (int v = 0; v < NV; v++) done[i][v] = sum[i][v];
                for (long i = 0; i < MIN(MR, m - i0); i++) {
                    float *row = c + (i0 + i) * n + j0;
                    long j = 0;
                    for (; j + VL <= width; j += VL) *(vec *)(row + j) += done[i][j / VL];
                    for (; j < width; j++) row[j] += ((float *)done[i])[j];
                }
            }
        }
}
