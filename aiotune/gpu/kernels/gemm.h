
/* A float32 GEMM: `matmul`, or with CONVOLUTION defined `conv2d`, whose rows of A are the windows
 * of an image, gathered as they are loaded (an implicit GEMM).
 *
 * Tiles go from global to shared memory while earlier ones are multiplied: through registers, or
 * with ASYNC by cp.async. Fragments go from there to registers one k ahead. Rows and columns beyond
 * the matrix repeat its last ones and are not stored; beyond the depth, both operands are zero.
 */

#define THREADS (BM / TM * (BN / TN))
#define LANES_N (32 / LANES_M)
#define WM (TM * LANES_M) /* A warp's tile is WM by WN. */
#define WN (TN * LANES_N)

/* The block copies a tile in passes, of one vector for each thread. */
#define A_PASS_ROWS (THREADS * VEC_A / BK)
#define B_PASS_ROWS (THREADS * VEC_B / BN)
#define A_PASSES CEIL_DIV(BM, A_PASS_ROWS)
#define B_PASSES CEIL_DIV(BK, B_PASS_ROWS)

#if A_STEP == 1
/* A is transposed in shared memory. The padding and the skew spread its stores over the banks. */
#define A_INDEX(row, k) ((k) * (BM + 4) + (k) / 8 * GREATER(4, 32 * VEC_A / BK) + (row))
#define A_FLOATS (BK * (BM + 4) + 32)
#define A_ROW(i, lane) interleaved(i, TM, lane, LANES_M)
#define A_COPIED_ROW(slot) (slot)
#else
/* A keeps its order, so that cp.async can copy vectors, and a thread reads A_STEP values of k at
 * once. The padding spreads those reads over the banks, and the order of the rows the stores. */
#define A_INDEX(row, k) ((row) * (BK + 4) + (k))
#define A_FLOATS (BM * (BK + 4))
#define A_ROW(i, lane) ((i) * LANES_M + (lane))
#define A_COPIED_ROW(slot) ((slot) / 8 * 8 + (slot) % (32 / BK) * (BK / 4) + (slot) % 8 / (32 / BK))
#endif
#define STAGE_FLOATS (A_FLOATS + BK * BN)
#define SHARED_FLOATS (STAGES * STAGE_FLOATS)

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
FUNCTION void start_copy(int width, float *to, const float *from, bool inside) {
    unsigned place = __cvta_generic_to_shared(to), bytes = inside ? 4 * width : 0;
#define OPERANDS "r"(place), "l"(from), "r"(bytes)
    if (width == 4) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::OPERANDS);
    if (width == 2) asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::OPERANDS);
    if (width == 1) asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::OPERANDS);
}
#define COMMIT_COPIES() asm volatile("cp.async.commit_group;")
#define AWAIT_COPIES(but) asm volatile("cp.async.wait_group %0;" ::"n"(but) : "memory")
#else
FUNCTION void start_copy(int width, SHARED float *to, GLOBAL const float *from, bool inside) {
    float values[4];
    load_or_zero(width, values, from, inside);
    STORE(SHARED, width, to, values);
}
#define COMMIT_COPIES()
#define AWAIT_COPIES(but)
#endif

/* Offsets are unsigned, since those of the padding and beyond the depth may wrap. None is read. */
typedef struct {
    GLOBAL const float *a, *b;
    GLOBAL float *c;
    unsigned rows, columns, depth; /* Of one group's product. */
    unsigned row_length;           /* Of B and C. */
#ifdef CONVOLUTION
    unsigned height, width, channels, group_channels, out_height, out_width, size_x;
    unsigned stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
#endif
} Problem;

#ifdef CONVOLUTION
/* A row of A is a window, and k is a tap of it and a channel. */
typedef struct { unsigned offset, y, x; } Row;
typedef struct { unsigned y, x, channel; } Column;

FUNCTION Row row_at(const Problem *p, unsigned index, unsigned group) {
    unsigned line = index / p->out_width, image = line / p->out_height;
    Row row;
    row.y = line % p->out_height * p->stride_y - p->padding_y;
    row.x = index % p->out_width * p->stride_x - p->padding_x;
    row.offset = ((image * p->height + row.y) * p->width + row.x) * p->channels;
    row.offset += group * p->group_channels;
    return row;
}

FUNCTION Column column_at(const Problem *p, unsigned k) {
    unsigned tap = k / p->group_channels;
    Column column = {tap / p->size_x * p->dilation_y, tap % p->size_x * p->dilation_x,
                     k % p->group_channels};
    return column;
}

/* This is addition with carries, so that the main loop has no division. */
FUNCTION Column add_columns(const Problem *p, Column from, Column by) {
    Column sum = {from.y + by.y, from.x + by.x, from.channel + by.channel};
    if (sum.channel >= p->group_channels) sum.channel -= p->group_channels, sum.x += p->dilation_x;
    unsigned span = p->size_x * p->dilation_x;
    if (sum.x >= span) sum.x -= span, sum.y += p->dilation_y;
    return sum;
}

FUNCTION unsigned offset_of(const Problem *p, Row row, Column column) {
    return row.offset + ((column.y * p->width + column.x) * p->channels + column.channel);
}

FUNCTION bool is_stored(const Problem *p, Row row, Column column) {
    return (row.y + column.y < p->height) & (row.x + column.x < p->width);
}
#else
typedef unsigned Row, Column;
FUNCTION Row row_at(const Problem *p, unsigned index, unsigned group) { return index * p->depth; }
FUNCTION Column column_at(const Problem *p, unsigned k) { return k; }
FUNCTION Column add_columns(const Problem *p, Column from, Column by) { return from + by; }
FUNCTION unsigned offset_of(const Problem *p, Row row, Column column) { return row + column; }
FUNCTION bool is_stored(const Problem *p, Row row, Column column) { return true; }
#endif

/* A thread's share of copying the tiles. */
typedef struct {
    Row rows[A_PASSES];
    Column column, step;
    unsigned b_offset;
    int left;             /* The depth that remains. */
    int a_k, b_k;         /* In a tile. */
    int a_place, b_place; /* In a stage. */
    bool copies_a, copies_b;
    float a[A_PASSES][VEC_A], b[B_PASSES][VEC_B];
} Copier;

FUNCTION void open_copier(Copier *copier, const Problem *p, Part part) {
    unsigned a_k = THREAD_INDEX % (BK / VEC_A) * VEC_A, slot = THREAD_INDEX / (BK / VEC_A);
    unsigned b_k = THREAD_INDEX / (BN / VEC_B), b_column = THREAD_INDEX % (BN / VEC_B) * VEC_B;
    unsigned a_row = A_COPIED_ROW(slot);
    UNROLLED(i, A_PASSES) {
        unsigned row = part.row + a_row + i * A_PASS_ROWS;
        copier->rows[i] = row_at(p, LESSER(row, p->rows - 1), part.group);
    }
    copier->column = column_at(p, part.k + a_k);
    copier->step = column_at(p, BK);
    copier->b_offset = (part.k + b_k) * p->row_length + part.group * p->columns +
                       LESSER(part.column + b_column, p->columns - VEC_B);
    copier->left = part.depth, copier->a_k = a_k, copier->b_k = b_k;
    copier->a_place = A_INDEX(a_row, a_k);
    copier->b_place = A_FLOATS + b_k * BN + b_column;
    KEEP(copier->a_place);
    KEEP(copier->b_place);
    copier->copies_a = A_PASS_ROWS <= BM || a_row < BM;
    copier->copies_b = B_PASS_ROWS <= BK || b_k < BK;
}

/* Starts to load the next tiles: with ASYNC into `stage`, and else into registers. */
FUNCTION void fetch(Copier *copier, const Problem *p, SHARED float *stage) {
    UNROLLED(i, A_PASSES) {
        GLOBAL const float *from = p->a + offset_of(p, copier->rows[i], copier->column);
        bool inside = (copier->a_k < copier->left) & is_stored(p, copier->rows[i], copier->column);
        SHARED float *to = stage + copier->a_place + A_INDEX(i * A_PASS_ROWS, 0);
        if (!ASYNC) load_or_zero(VEC_A, copier->a[i], from, inside & copier->copies_a);
        else if (copier->copies_a) start_copy(VEC_A, to, from, inside);
    }
    UNROLLED(i, B_PASSES) {
        GLOBAL const float *from = p->b + (copier->b_offset + i * B_PASS_ROWS * p->row_length);
        bool inside = copier->b_k < copier->left - i * B_PASS_ROWS;
        SHARED float *to = stage + copier->b_place + i * B_PASS_ROWS * BN;
        if (!ASYNC) load_or_zero(VEC_B, copier->b[i], from, inside & copier->copies_b);
        else if (copier->copies_b) start_copy(VEC_B, to, from, inside);
    }
    if (ASYNC) { COMMIT_COPIES(); }
    copier->column = add_columns(p, copier->column, copier->step);
    copier->b_offset += BK * p->row_length;
    copier->left -= BK;
}

/* Ends the oldest fetch, which is for `stage`, and lets the whole block read that. */
FUNCTION void publish(const Copier *copier, SHARED float *stage) {
#if ASYNC
    AWAIT_COPIES(STAGES - 2);
#else
    if (STAGES == 1) BARRIER();
    if (copier->copies_a) UNROLLED(i, A_PASSES) {
        SHARED float *to = stage + copier->a_place + A_INDEX(i * A_PASS_ROWS, 0);
        if (A_STEP > 1) STORE(SHARED, VEC_A, to, copier->a[i]);
        else UNROLLED(k, VEC_A) to[A_INDEX(0, k)] = copier->a[i][k];
    }
    if (copier->copies_b) UNROLLED(i, B_PASSES)
        STORE(SHARED, VEC_B, stage + copier->b_place + i * B_PASS_ROWS * BN, copier->b[i]);
#endif
    BARRIER();
}

typedef struct {
    int row, column; /* The thread's first, in the block's tile. */
    float a[TM * A_STEP], b[TN];
} Fragments;

FUNCTION void read_fragments(Fragments *to, SHARED const float *stage, int k, bool with_a) {
    SHARED const float *a = stage + A_INDEX(to->row, k);
    if (with_a && A_STEP == 1) read_interleaved(to->a, a, TM, LANES_M);
    if (with_a && A_STEP > 1)
        UNROLLED(i, TM) LOAD(SHARED, A_STEP, to->a + i * A_STEP, a + A_INDEX(A_ROW(i, 0), 0));
    read_interleaved(to->b, stage + A_FLOATS + k * BN + to->column, TN, LANES_N);
}

/* Multiplies the fragments of one k, while those of the next are read. `phase` is k % A_STEP. */
FUNCTION void multiply(float *sums, Fragments *now, int phase, SHARED const float *stage,
                       int next_k) {
    Fragments next = *now;
    read_fragments(&next, stage, next_k, phase == A_STEP - 1);
    add_outer_product(sums, now->a + phase, A_STEP, now->b);
    *now = next;
}

FUNCTION void gemm(const Problem *p, GLOBAL float *workspace, GLOBAL int *counters,
                   SHARED float *shared) {
    Part part = part_of_block(p->rows, p->columns, p->depth);
    Copier copier;
    open_copier(&copier, p, part);
    UNROLLED(i, ASYNC ? STAGES - 1 : 1) fetch(&copier, p, shared + i * STAGE_FLOATS);

    unsigned warp = THREAD_INDEX / 32, lane = THREAD_INDEX % 32;
    Fragments fragments;
    int lane_m = lane_row(lane, LANES_N), lane_n = lane_column(lane, LANES_N);
    fragments.row = warp / (BN / WN) * WM + A_ROW(0, lane_m);
    fragments.column = warp % (BN / WN) * WN + interleaved(0, TN, lane_n, LANES_N);
    KEEP(fragments.row);
    KEEP(fragments.column);
    float sums[TM * TN];
    UNROLLED(i, TM * TN) sums[i] = 0;
    publish(&copier, shared);
    fetch(&copier, p, shared + (STAGES - 1) * STAGE_FLOATS);
    read_fragments(&fragments, shared, 0, true);

    int reading = 0, left = part.depth;
#pragma unroll 1
    do {
#pragma unroll 1
        for (int k = 0; k < BK - UNROLL; k += UNROLL)
            UNROLLED(i, UNROLL) multiply(sums, &fragments, i % A_STEP, shared + reading, k + i + 1);
        UNROLLED(i, UNROLL - 1)
            multiply(sums, &fragments, i % A_STEP, shared + reading, BK - UNROLL + i + 1);
        /* The barrier comes before the last k, whose FMAs then hide the next stage's first reads.
         * The fetch ends the loop, since from its start ptxas moves the loads towards their use. */
        int spare = reading;
        reading = reading == (STAGES - 1) * STAGE_FLOATS ? 0 : reading + STAGE_FLOATS;
        publish(&copier, shared + reading);
        fetch(&copier, p, shared + spare);
        multiply(sums, &fragments, A_STEP - 1, shared + reading, 0);
    } while ((left -= BK) > 0);
    if (ASYNC) { AWAIT_COPIES(0); }
    if (!combine_splits(sums, workspace, counters, shared, THREADS)) return;

    UNROLLED(i, TM) UNROLLED(j, TN / VEC_B) {
        unsigned row = part.row + fragments.row + A_ROW(i, 0);
        unsigned column = part.column + fragments.column + interleaved(j * VEC_B, TN, 0, LANES_N);
        GLOBAL float *to = p->c + (row * p->row_length + part.group * p->columns + column);
        if (row < p->rows && column < p->columns)
            STORE(GLOBAL, VEC_B, to, sums + i * TN + j * VEC_B);
    }
}

#ifdef CONVOLUTION
KERNEL conv2d(CONVOLUTION_PARAMETERS) {
    DECLARE_SHARED(shared);
    Problem p;
    p.a = image, p.b = weights, p.c = output;
    p.height = height, p.width = width, p.channels = channels, p.group_channels = channels / groups;
    p.size_x = size_x, p.stride_y = stride_y, p.stride_x = stride_x;
    p.padding_y = padding_y, p.padding_x = padding_x;
    p.dilation_y = dilation_y, p.dilation_x = dilation_x;
    p.out_height = (height + 2 * padding_y - dilation_y * (size_y - 1) - 1) / stride_y + 1;
    p.out_width = (width + 2 * padding_x - dilation_x * (size_x - 1) - 1) / stride_x + 1;
    p.rows = batch * p.out_height * p.out_width, p.columns = filters / groups;
    p.depth = size_y * size_x * p.group_channels, p.row_length = filters;
    gemm(&p, workspace, counters, shared);
}
#else
/* c = a b, where a is m x k, b is k x n, and all are row-major. */
KERNEL matmul(GLOBAL float *RESTRICT c, GLOBAL const float *RESTRICT a,
              GLOBAL const float *RESTRICT b, GLOBAL float *workspace, GLOBAL int *counters,
              unsigned m, unsigned n, unsigned k) {
    DECLARE_SHARED(shared);
    Problem p = {a, b, c, m, n, k, n};
    gemm(&p, workspace, counters, shared);
}
#endif
