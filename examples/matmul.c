/* C = A B in fp32, row-major, for any m, n and k. The knobs arrive as macros:
 *
 *   VL        floats in a vector
 *   MR, NV    the register tile: MR rows by NV vectors
 *   KC, NC    the block of B that is packed to stay in the L2 cache
 *   UNROLL    steps of k in one turn of the inner loop
 *   BY_ROWS   threads share out the rows of C if 1, its columns if 0
 */
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <malloc.h>
#define aligned_alloc(alignment, size) _aligned_malloc(size, alignment)
#define free _aligned_free
#endif

#define NR (NV * VL)
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)

typedef float vec __attribute__((vector_size(4 * VL), aligned(4), may_alias));

/* Lay a block of B out as panels NR wide, so that the inner loop reads it in one stream. */
static void pack_b(float *packed, const float *b, long stride, long depth, long width) {
    long whole = width / NR * NR;
    for (long p = 0; p < depth; p++) {
        const float *row = b + p * stride;
        for (long j = 0; j < whole; j += NR)
            for (int v = 0; v < NV; v++)
                ((vec *)(packed + j * depth + p * NR))[v] = ((const vec *)(row + j))[v];
        if (whole < width) {
            float *rest = packed + whole * depth + p * NR;
            memset(rest, 0, NR * sizeof(float));
            memcpy(rest, row + whole, (width - whole) * sizeof(float));
        }
    }
}

/* One MR x NR tile of C, summed in registers. */
static inline void tile(float *c, long stride, float (*a)[KC + 16], const vec *b, long depth,
                        long rows, long columns, int first) {
    vec sum[MR][NV];
    UNROLLED(MR) for (int i = 0; i < MR; i++)
        UNROLLED(NV) for (int v = 0; v < NV; v++) {
            sum[i][v] = (vec){0};
            __builtin_prefetch(c + i * stride + v * VL, 1);
        }
    UNROLLED(UNROLL) for (long p = 0; p < depth; p++)
        UNROLLED(MR) for (int i = 0; i < MR; i++)
            UNROLLED(NV) for (int v = 0; v < NV; v++)
                sum[i][v] += a[i][p] * b[p * NV + v];

    if (rows == MR && columns == NR) {
        UNROLLED(MR) for (int i = 0; i < MR; i++)
            UNROLLED(NV) for (int v = 0; v < NV; v++) {
                vec *to = (vec *)(c + i * stride) + v;
                if (!first) sum[i][v] += *to;
                *to = sum[i][v];
            }
        return;
    }
    float edge[MR][NR];
    UNROLLED(MR) for (int i = 0; i < MR; i++)
        UNROLLED(NV) for (int v = 0; v < NV; v++)
            ((vec *)edge[i])[v] = sum[i][v];
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < columns; j++)
            c[i * stride + j] = first ? edge[i][j] : edge[i][j] + c[i * stride + j];
}

/* One thread's part of C: `rows` by `columns`. */
static void part(float *c, const float *a, const float *b, long rows, long columns, long n, long k) {
    enum { BLOCK = (NC + NR - 1) / NR * NR };
    float *packed_b = aligned_alloc(64, sizeof(float) * KC * BLOCK);
    /* The padding keeps rows from falling into one set of the L1 cache. */
    float packed_a[MR][KC + 16] __attribute__((aligned(64))) = {{0}};
    for (long j0 = 0; j0 < columns; j0 += BLOCK)
        for (long p0 = 0; p0 < k; p0 += KC) {
            long width = MIN(BLOCK, columns - j0), depth = MIN(KC, k - p0);
            pack_b(packed_b, b + p0 * n + j0, n, depth, width);
            for (long i0 = 0; i0 < rows; i0 += MR) {
                long height = MIN(MR, rows - i0);
                for (long i = 0; i < height; i++)
                    memcpy(packed_a[i], a + (i0 + i) * k + p0, depth * sizeof(float));
                for (long j = 0; j < width; j += NR)
                    tile(c + i0 * n + j0 + j, n, packed_a, (const vec *)(packed_b + j * depth),
                         depth, height, MIN(NR, width - j), p0 == 0);
            }
        }
    free(packed_b);
}

void matmul(float *c, const float *a, const float *b, long m, long n, long k, int threads) {
    long side = BY_ROWS ? m : n, step = BY_ROWS ? MR : NR;
    long share = ((side + step - 1) / step + threads - 1) / threads * step;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long start = 0; start < side; start += share) {
        long length = MIN(share, side - start);
        if (BY_ROWS)
            part(c + start * n, a + start * k, b, length, n, n, k);
        else
            part(c + start, a, b + start, m, length, n, k);
    }
}
