
/* A 3x3 convolution of stride 1 by Winograd's F(TILE x TILE, 3x3), fused into one kernel (Lavin and
 * Gray, 2016). It takes the arguments of `conv2d`.
 *
 * A row of the product is a tile of the output. In each step a block transforms BM patches and BN
 * filters, of BK channels, into shared memory. Each of the transform's POINTS has a product, and a
 * team of threads for that. Transforming the filters here costs a few additions, and saves a
 * kernel and the traffic of the larger, transformed weights.
 */

#define PATCH (TILE + 2)
#define POINTS (PATCH * PATCH)
#define LANES_M (BM / TM)
#define LANES_N (BN / TN)
#define THREADS (POINTS * LANES_M * LANES_N)

/* The paddings spread the stores of patches, and the reads of a warp's teams, over the banks. */
#define PATCH_STRIDE (BM + GREATER(4, 32 / BK))
#define PATCH_FLOATS (BK * PATCH_STRIDE)
#define POINT_FLOATS (PATCH_FLOATS + BK * BN + 16)
#define STAGE_FLOATS (POINTS * POINT_FLOATS)
#define RESULT_STRIDE (BN + 16)
#define SHARED_FLOATS (STAGES * STAGE_FLOATS + 2 * BM)

/* A job is one channel of a patch, or of VEC_B filters; or at the end one filter of a tile. */
#define PATCH_JOBS (BM * BK)
#define FILTER_JOBS (BN / VEC_B * BK)
#define RESULT_JOBS (LANES_M * BN)
#define TURNS(jobs) CEIL_DIV(jobs, THREADS)
#define IS_JOB(job, jobs) ((jobs) % THREADS == 0 || (job) < (jobs))

/* The transforms in one dimension. The filter's factors are in the result's, which runs least. */
#if TILE == 2
FUNCTION void transform_patch(float *to, const float *d) {
    to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
}

FUNCTION void transform_filter(float *to, const float *g) {
    float even = g[0] + g[2];
    to[0] = g[0], to[1] = even + g[1], to[2] = even - g[1], to[3] = g[2];
}

FUNCTION void transform_result(float *to, const float *m) {
    to[0] = m[0] + 0.5f * (m[1] + m[2]), to[1] = 0.5f * (m[1] - m[2]) - m[3];
}
#else
FUNCTION void transform_patch(float *to, const float *d) {
    float even1 = d[4] - 4 * d[2], odd1 = d[3] - 4 * d[1], even2 = d[4] - d[2], odd2 = d[3] - d[1];
    to[0] = 4 * d[0] + (d[4] - 5 * d[2]), to[5] = 4 * d[1] + (d[5] - 5 * d[3]);
    to[1] = even1 + odd1, to[2] = even1 - odd1, to[3] = even2 + 2 * odd2, to[4] = even2 - 2 * odd2;
}

FUNCTION void transform_filter(float *to, const float *g) {
    float even1 = g[0] + g[2], even2 = g[0] + 4 * g[2];
    to[0] = g[0], to[5] = g[2];
    to[1] = even1 + g[1], to[2] = even1 - g[1], to[3] = even2 + 2 * g[1], to[4] = even2 - 2 * g[1];
}

FUNCTION void transform_result(float *to, const float *m) {
    float even1 = (m[1] + m[2]) * (-1.0f / 6), odd1 = (m[1] - m[2]) * (-1.0f / 6);
    float even2 = (m[3] + m[4]) * (1.0f / 24), odd2 = (m[3] - m[4]) * (1.0f / 24);
    to[0] = 0.25f * m[0] + even1 + even2, to[1] = odd1 + 2 * odd2;
    to[2] = even1 + 4 * even2, to[3] = odd1 + 8 * odd2 + m[5];
}
#endif

/* Applies a transform to the columns of `from`, whose side is `side`, and then to the rows. */
#define TRANSFORM_2D(transform, to, new_side, from, side)                      \
    do {                                                                       \
        float partial_[new_side][side];                                        \
        UNROLLED(x_, side) {                                                   \
            float column_[side], result_[new_side];                            \
            UNROLLED(y_, side) column_[y_] = (from)[y_ * (side) + x_];         \
            transform(result_, column_);                                       \
            UNROLLED(y_, new_side) partial_[y_][x_] = result_[y_];             \
        }                                                                      \
        UNROLLED(y_, new_side) transform((to) + y_ * (new_side), partial_[y_]); \
    } while (0)

typedef struct {
    GLOBAL const float *image, *weights;
    unsigned height, width, channels, filters, group_channels, group_filters;
    unsigned out_height, out_width, tiles_y, tiles_x, tiles;
} Problem;

typedef struct { unsigned image, y, x; } Corner;

FUNCTION Corner corner_of(const Problem *p, unsigned tile) {
    unsigned line = tile / p->tiles_x;
    Corner corner = {line / p->tiles_y, line % p->tiles_y * TILE, tile % p->tiles_x * TILE};
    return corner;
}

/* Filters are dealt from the last thread down, since the first may have more patches. */
FUNCTION unsigned patch_job(int turn) { return turn * THREADS + THREAD_INDEX; }
FUNCTION unsigned filter_job(int turn) { return turn * THREADS + THREADS - 1 - THREAD_INDEX; }

/* A thread's share of loading. Offsets are unsigned, since those of the padding may wrap. */
typedef struct {
    unsigned patch_offsets[TURNS(PATCH_JOBS)], filter_offsets[TURNS(FILTER_JOBS)];
    unsigned outside[TURNS(PATCH_JOBS)]; /* Bit y for a row in the padding, 8 + x for a column. */
    int left;                            /* The block's channels that remain. */
    float patches[TURNS(PATCH_JOBS)][POINTS], filters[TURNS(FILTER_JOBS)][9][VEC_B];
} Loader;

FUNCTION void open_loader(Loader *loader, const Problem *p, Part part, unsigned padding_y,
                          unsigned padding_x) {
    UNROLLED(turn, TURNS(PATCH_JOBS)) {
        unsigned job = patch_job(turn), tile = part.row + job / BK;
        Corner corner = corner_of(p, tile);
        unsigned y = corner.y - padding_y, x = corner.x - padding_x;
        unsigned outside = IS_JOB(job, PATCH_JOBS) && tile < p->tiles ? 0 : ~0u;
        UNROLLED(i, PATCH) outside |= (y + i >= p->height) << i | (x + i >= p->width) << (8 + i);
        loader->outside[turn] = outside;
        unsigned pixel = (corner.image * p->height + y) * p->width + x;
        unsigned channel = part.group * p->group_channels + part.k + job % BK;
        loader->patch_offsets[turn] = pixel * p->channels + channel;
    }
    UNROLLED(turn, TURNS(FILTER_JOBS)) {
        unsigned job = filter_job(turn), filter = part.column + job % (BN / VEC_B) * VEC_B;
        loader->filter_offsets[turn] = (part.k + job / (BN / VEC_B)) * p->filters +
                                       part.group * p->group_filters +
                                       LESSER(filter, p->group_filters - VEC_B);
    }
    loader->left = part.depth;
}

/* Loads the next BK channels into registers. */
FUNCTION void fetch(Loader *loader, const Problem *p) {
    UNROLLED(turn, TURNS(PATCH_JOBS)) {
        unsigned outside = (int)(patch_job(turn) % BK) < loader->left ? loader->outside[turn] : ~0u;
        UNROLLED(y, PATCH) UNROLLED(x, PATCH) {
            unsigned offset = loader->patch_offsets[turn] + (y * p->width + x) * p->channels;
            bool inside = (outside & (1 << y | 256 << x)) == 0;
            load_or_zero(1, loader->patches[turn] + y * PATCH + x, p->image + offset, inside);
        }
        loader->patch_offsets[turn] += BK;
    }
    UNROLLED(turn, TURNS(FILTER_JOBS)) {
        unsigned job = filter_job(turn);
        bool inside = IS_JOB(job, FILTER_JOBS) && (int)(job / (BN / VEC_B)) < loader->left;
        UNROLLED(tap, 9) {
            unsigned offset = loader->filter_offsets[turn] + tap * p->group_channels * p->filters;
            load_or_zero(VEC_B, loader->filters[turn][tap], p->weights + offset, inside);
        }
        loader->filter_offsets[turn] += BK * p->filters;
    }
    loader->left -= BK;
}

/* Transforms what was fetched into `stage`. */
FUNCTION void transform_operands(const Loader *loader, SHARED float *stage) {
    UNROLLED(turn, TURNS(PATCH_JOBS)) if (IS_JOB(patch_job(turn), PATCH_JOBS)) {
        SHARED float *to = stage + patch_job(turn) % BK * PATCH_STRIDE + patch_job(turn) / BK;
        float points[POINTS];
        TRANSFORM_2D(transform_patch, points, PATCH, loader->patches[turn], PATCH);
        UNROLLED(point, POINTS) to[point * POINT_FLOATS] = points[point];
    }
    UNROLLED(turn, TURNS(FILTER_JOBS)) if (IS_JOB(filter_job(turn), FILTER_JOBS)) {
        SHARED float *to = stage + PATCH_FLOATS + filter_job(turn) * VEC_B;
        float points[VEC_B][POINTS];
        UNROLLED(i, VEC_B) {
            float taps[9];
            UNROLLED(tap, 9) taps[tap] = loader->filters[turn][tap][i];
            TRANSFORM_2D(transform_filter, points[i], PATCH, taps, 3);
        }
        UNROLLED(point, POINTS) {
            float vector[4];
            UNROLLED(i, VEC_B) vector[i] = points[i][point];
            STORE(SHARED, VEC_B, to + point * POINT_FLOATS, vector);
        }
    }
}

/* For each of the block's tiles: the offset of its output, and a mask of the pixels that exist. */
FUNCTION void list_outputs(SHARED unsigned *outputs, const Problem *p, Part part) {
    for (unsigned i = THREAD_INDEX; i < BM; i += THREADS) {
        Corner corner = corner_of(p, part.row + i);
        unsigned pixel = (corner.image * p->out_height + corner.y) * p->out_width + corner.x;
        unsigned mask = 0;
        UNROLLED(y, TILE) UNROLLED(x, TILE)
            mask |= (corner.y + y < p->out_height && corner.x + x < p->out_width) << (y * TILE + x);
        outputs[2 * i] = pixel * p->filters + part.group * p->group_filters + part.column;
        outputs[2 * i + 1] = part.row + i < p->tiles ? mask : 0;
    }
}

KERNEL winograd(CONVOLUTION_PARAMETERS) {
    DECLARE_SHARED(shared);
    Problem p = {image, weights, height, width, channels, filters};
    p.group_channels = channels / groups, p.group_filters = filters / groups;
    p.out_height = height + 2 * padding_y - 2, p.out_width = width + 2 * padding_x - 2;
    p.tiles_y = CEIL_DIV(p.out_height, TILE), p.tiles_x = CEIL_DIV(p.out_width, TILE);
    p.tiles = batch * p.tiles_y * p.tiles_x;
    Part part = part_of_block(p.tiles, p.group_filters, p.group_channels);
    Loader loader;
    open_loader(&loader, &p, part, padding_y, padding_x);
    fetch(&loader, &p);
    SHARED unsigned *outputs = (SHARED unsigned *)(shared + STAGES * STAGE_FLOATS);
    list_outputs(outputs, &p, part);

    unsigned lane = THREAD_INDEX % (LANES_M * LANES_N);
    int own_point = THREAD_INDEX / (LANES_M * LANES_N) * POINT_FLOATS;
    int lane_m = lane_row(lane, LANES_N);
    int column = interleaved(0, TN, lane_column(lane, LANES_N), LANES_N);
    float sums[TM * TN];
    UNROLLED(i, TM * TN) sums[i] = 0;
    int step = 0;
#pragma unroll 1
    do {
        SHARED float *stage = shared + (step & (STAGES - 1)) * STAGE_FLOATS;
        if (STAGES == 1) BARRIER();
        transform_operands(&loader, stage);
        /* The branch also keeps ptxas from moving the loads down, towards their use. */
        if (loader.left > 0) fetch(&loader, &p);
        BARRIER();
        SHARED const float *patches = stage + own_point + interleaved(0, TM, lane_m, LANES_M);
        SHARED const float *kernels = stage + own_point + PATCH_FLOATS + column;
#pragma unroll 1
        for (int k = 0; k < BK; k += UNROLL) UNROLLED(i, UNROLL) {
            float a[TM], b[TN];
            read_interleaved(a, patches + (k + i) * PATCH_STRIDE, TM, LANES_M);
            read_interleaved(b, kernels + (k + i) * BN, TN, LANES_N);
            add_outer_product(sums, a, 1, b);
        }
    } while (++step * BK < part.depth);
    bool has_result = combine_splits(sums, workspace, counters, shared, THREADS);
#ifndef __OPENCL_VERSION__ /* PoCL 3 miscompiles barriers that a whole block may skip. */
    if (!has_result) return;
#endif

    /* A tile's points lie in every team, so they meet in shared memory, a row of sums at a time. */
    UNROLLED(i, TM) {
        BARRIER();
        SHARED float *to = shared + own_point + lane_m * RESULT_STRIDE + column;
        UNROLLED(j, TN / 4) STORE(SHARED, 4, to + 4 * j * LANES_N, sums + i * TN + 4 * j);
        BARRIER();
#pragma unroll 1
        for (unsigned job = THREAD_INDEX; job < RESULT_JOBS; job += THREADS) {
            unsigned filter = job % BN, tile = interleaved(i, TM, job / BN, LANES_M);
            unsigned first = outputs[2 * tile] + filter;
            bool exists = has_result && part.column + filter < p.group_filters;
            unsigned mask = exists ? outputs[2 * tile + 1] : 0;
            float points[POINTS], pixels[TILE * TILE];
            UNROLLED(point, POINTS)
                points[point] = shared[point * POINT_FLOATS + job / BN * RESULT_STRIDE + filter];
            TRANSFORM_2D(transform_result, pixels, TILE, points, PATCH);
            UNROLLED(y, TILE) UNROLLED(x, TILE) if (mask >> (y * TILE + x) & 1)
                output[first + (y * p.out_width + x) * filters] = pixels[y * TILE + x];
        }
    }
}
