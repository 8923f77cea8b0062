/* C = A B in fp32, row-major, on one thread, for small and odd shapes as well as large ones.
 *
 *   MR, NV      the register tile: MR rows by NV vectors. Smaller tiles cover the edges
 *   KC, NC      the block of B that stays in the L2 cache
 *   PACK_FROM   B is packed if A has this many rows; for fewer, the copy costs more than it saves
 *   UNROLL      steps of k in one turn of the inner loop
 */
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define VL 16
#elif defined(__AVX__)
#define VL 8
#else
#define VL 4
#endif

#define NR (NV * VL)
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)
#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * VL), aligned(4), may_alias));
typedef int lanes __attribute__((vector_size(4 * VL)));

/* These move the first `count` floats of a vector, and touch no memory beyond them. They use the
 * built-ins of GCC and Clang, since <immintrin.h> takes longer to compile than this file. */
#if defined(__AVX512F__)
INLINE vec load_part(const float *from, int count) {
    return __builtin_ia32_loadups512_mask(from, (vec){0}, (1 << count) - 1);
}
INLINE void store_part(float *to, vec value, int count) {
    __builtin_ia32_storeups512_mask(to, value, (1 << count) - 1);
}
#elif defined(__AVX__)
#define FIRST_LANES(count) ((lanes){0, 1, 2, 3, 4, 5, 6, 7} < (count))
INLINE vec load_part(const float *from, int count) {
    return __builtin_ia32_maskloadps256((const void *)from, FIRST_LANES(count));
}
INLINE void store_part(float *to, vec value, int count) {
    __builtin_ia32_maskstoreps256((void *)to, FIRST_LANES(count), value);
}
#else
INLINE vec load_part(const float *from, int count) {
    if (count == VL) return *(const vec *)from;
    return (vec){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
INLINE void store_part(float *to, vec value, int count) {
    for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}
#endif

struct block {
    long a_stride, b_stride, c_stride, depth;
    int is_first; /* Whether it starts the sums in C, or adds to them. */
};

/* A tile of C, summed in registers. `rows` and `vectors` are constants wherever it is called. */
INLINE void tile(float *c, const float *a, const float *b, const struct block *block,
                 const int rows, const int vectors, int last_lanes) {
    const long a_stride = block->a_stride, b_stride = block->b_stride, c_stride = block->c_stride;
    const long depth = block->depth;
    vec sum[MR][NV];
    UNROLLED(16) for (int i = 0; i < rows; i++)
        UNROLLED(8) for (int v = 0; v < vectors; v++) sum[i][v] = (vec){0};
    UNROLLED(UNROLL) for (long p = 0; p < depth; p++, b += b_stride) {
        vec row[NV];
        UNROLLED(8) for (int v = 0; v < vectors; v++)
            row[v] = v < vectors - 1 ? ((const vec *)b)[v] : load_part(b + v * VL, last_lanes);
        UNROLLED(16) for (int i = 0; i < rows; i++)
            UNROLLED(8) for (int v = 0; v < vectors; v++) sum[i][v] += a[i * a_stride + p] * row[v];
    }
    if (!block->is_first) {
        UNROLLED(16) for (int i = 0; i < rows; i++)
            UNROLLED(8) for (int v = 0; v < vectors; v++)
                sum[i][v] +=
                    load_part(c + i * c_stride + v * VL, v < vectors - 1 ? VL : last_lanes);
    }
    UNROLLED(16) for (int i = 0; i < rows; i++)
        UNROLLED(8) for (int v = 0; v < vectors; v++)
            store_part(c + i * c_stride + v * VL, sum[i][v], v < vectors - 1 ? VL : last_lanes);
}

/* `rows` rows of a block of C. Each panel of B, NR wide, starts `panel_stride` after the last. */
INLINE void strip(float *c, const float *a, const float *b, const struct block *block,
                  const int rows, long width, long panel_stride) {
    for (; width > NR - VL; width -= NR, c += NR, b += panel_stride)
        tile(c, a, b, block, rows, NV, MIN(width - (NR - VL), VL));
#define EDGE(vectors)                                                               \
    if (vectors < NV && width > (vectors - 1) * VL) {                               \
        tile(c, a, b, block, rows, vectors, MIN(width - (vectors - 1) * VL, VL));   \
        width -= vectors * VL, c += vectors * VL, b += vectors * VL;                \
    }
    EDGE(3) EDGE(2) EDGE(1)
}

/* Lay a block of B out as panels NR wide, so that the inner loop reads it in one aligned stream. */
static void pack(float *packed, const float *b, long stride, long depth, long width) {
    const long whole = width / NR * NR;
    for (long p = 0; p < depth; p++, b += stride) {
        for (long j = 0; j < whole; j += NR)
            UNROLLED(8) for (int v = 0; v < NV; v++)
                ((vec *)(packed + j * depth + p * NR))[v] = ((const vec *)(b + j))[v];
        for (long j = whole; j < width; j += VL)
            *(vec *)(packed + whole * depth + p * NR + j - whole) =
                load_part(b + j, MIN(width - j, VL));
    }
}

void matmul(float *c, const float *a, const float *b, long m, long n, long k) {
    enum { WIDTH = (NC + NR - 1) / NR * NR, ON_STACK = 8192 };
    float on_stack[ON_STACK] __attribute__((aligned(64)));
    float *packed = NULL;
    char *memory = NULL;
    if (m >= PACK_FROM) {
        const long floats = MIN(k, KC) * MIN((n + NR - 1) / NR * NR, WIDTH);
        if (floats <= ON_STACK)
            packed = on_stack;
        else if ((memory = malloc(floats * sizeof(float) + 64)))
            packed = (float *)(memory + (64 - (size_t)memory % 64));
    }
    if (k == 0) memset(c, 0, m * n * sizeof(float));
    for (long j = 0; j < n; j += WIDTH)
        for (long p = 0; p < k; p += KC) {
            const long width = MIN(WIDTH, n - j), depth = MIN(KC, k - p);
            const struct block block = {k, packed ? NR : n, n, depth, p == 0};
            const long panel_stride = packed ? NR * depth : NR;
            const float *panels = packed ? packed : b + p * n + j;
            long i = 0;
            if (packed) pack(packed, b + p * n + j, n, depth, width);
            for (; i + MR <= m; i += MR)
                strip(c + i * n + j, a + i * k + p, panels, &block, MR, width, panel_stride);
#define LAST_ROWS(rows)                                                                 \
    for (; rows < MR && i + rows <= m; i += rows)                                       \
        strip(c + i * n + j, a + i * k + p, panels, &block, rows, width, panel_stride);
            LAST_ROWS(4) LAST_ROWS(2) LAST_ROWS(1)
        }
    if (memory) free(memory);
}
