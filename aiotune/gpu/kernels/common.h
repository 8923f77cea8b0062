/* What the templates share. This is both CUDA C++ and OpenCL C 1.2.
 *
 * A block computes BM rows by BN columns of a matrix product, in steps of BK along the sum. Each
 * thread keeps TM by TN sums in registers. With SPLIT_K, that many blocks share one tile's sum.
 */

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define RESTRICT restrict
#define THREAD_INDEX ((unsigned)get_local_id(0))
#define BLOCK_INDEX ((unsigned)get_group_id(0))
#define DECLARE_SHARED(name) __local float name[SHARED_FLOATS] __attribute__((aligned(16)))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define INCREMENT(counter) atomic_inc(counter)
#define KEEP(value)
/* OpenCL 1.2 has no fence between work-groups, so what they exchange must pass their own caches. */
#define EXCHANGED volatile __global
#ifdef __NV_CL_C_VERSION
#define DEVICE_FENCE() asm volatile("membar.gl;" ::: "memory")
#else
#define DEVICE_FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED
#define RESTRICT __restrict__
#define THREAD_INDEX threadIdx.x
#define BLOCK_INDEX blockIdx.x
#define DECLARE_SHARED(name) extern __shared__ __align__(16) float name[]
#define BARRIER() __syncthreads()
#define GLOBAL_BARRIER() __syncthreads()
#define INCREMENT(counter) atomicAdd(counter, 1)
/* To save a register, the compiler would work out such a value anew in every turn of a loop. */
#define KEEP(value) asm volatile("" : "+r"(value))
#define EXCHANGED
#define DEVICE_FENCE() __threadfence()
#endif

/* Each of these moves 1, 2 or 4 floats between registers and an address space in one access. */
#define LOAD(space, width, to, from)                                \
    do {                                                            \
        float *values_ = (to);                                      \
        if ((width) == 4) {                                         \
            float4 vector_ = *(space const float4 *)(from);         \
            values_[0] = vector_.x, values_[1] = vector_.y;         \
            values_[2] = vector_.z, values_[3] = vector_.w;         \
        } else if ((width) == 2) {                                  \
            float2 vector_ = *(space const float2 *)(from);         \
            values_[0] = vector_.x, values_[1] = vector_.y;         \
        } else {                                                    \
            values_[0] = *(from);                                   \
        }                                                           \
    } while (0)

#define STORE(space, width, to, from)                               \
    do {                                                            \
        const float *values_ = (from);                              \
        if ((width) == 4) {                                         \
            float4 vector_;                                         \
            vector_.x = values_[0], vector_.y = values_[1];         \
            vector_.z = values_[2], vector_.w = values_[3];         \
            *(space float4 *)(to) = vector_;                        \
        } else if ((width) == 2) {                                  \
            float2 vector_;                                         \
            vector_.x = values_[0], vector_.y = values_[1];         \
            *(space float2 *)(to) = vector_;                        \
        } else {                                                    \
            *(to) = values_[0];                                     \
        }                                                           \
    } while (0)

FUNCTION void load_or_zero(int width, float *to, GLOBAL const float *from, bool inside) {
    UNROLLED(i, width) to[i] = 0;
    if (inside) LOAD(GLOBAL, width, to, from);
}

/* Lanes cover their tile in pairs of rows. Then a lane reads the same vector of shared memory as
 * one of its neighbours, for both operands, and NVIDIA's GPUs serve such reads twice as fast. */
FUNCTION int lane_row(unsigned lane, int lanes_n) { return lane / (2 * lanes_n) * 2 + lane % 2; }
FUNCTION int lane_column(unsigned lane, int lanes_n) { return lane / 2 % lanes_n; }

/* A lane's `count` rows or columns lie in runs of up to four, between those of the other lanes, so
 * that the lanes read adjacent vectors and no bank twice. This is the place of number `index`. */
FUNCTION int interleaved(int index, int count, int lane, int lanes) {
    int run = LESSER(count, 4);
    return (index / run * lanes + lane) * run + index % run;
}

/* `from` is the place of the lane's first value. */
FUNCTION void read_interleaved(float *to, SHARED const float *from, int count, int lanes) {
    int run = LESSER(count, 4);
    UNROLLED(i, count / run) LOAD(SHARED, run, to + i * run, from + i * run * lanes);
}

/* Odd rows go backwards, so that each FMA can reuse an operand of the one before. */
FUNCTION void add_outer_product(float *sums, const float *a, int a_stride, const float *b) {
    UNROLLED(i, TM) UNROLLED(turn, TN) {
        int j = i % 2 ? TN - 1 - turn : turn;
        sums[i * TN + j] += a[i * a_stride] * b[j];
    }
}

/* A block's part of `groups` products of rows x depth by depth x columns. */
typedef struct {
    int group, row, column, k;
    int depth; /* What it sums is [k, k + depth). A split with no work sums one step of zeros. */
} Part;

/* Consecutive blocks go down GROUP_M tiles before they go across, so that they meet in L2. */
FUNCTION Part part_of_block(unsigned rows, unsigned columns, unsigned depth) {
    unsigned down = CEIL_DIV(rows, BM), across = CEIL_DIV(columns, BN);
    unsigned tile = BLOCK_INDEX / SPLIT_K;
    Part part;
    part.group = tile / (down * across);
    tile %= down * across;
    unsigned first = tile / (GROUP_M * across) * GROUP_M, rest = tile % (GROUP_M * across);
    unsigned band = GROUP_M == 1 ? 1 : LESSER(down - first, GROUP_M);
    part.row = (first + rest % band) * BM;
    part.column = rest / band * BN;
    int share = CEIL_DIV(depth, BK * SPLIT_K) * BK;
    part.k = BLOCK_INDEX % SPLIT_K * share;
    part.depth = LESSER((int)depth - part.k, share);
    return part;
}

/* Split-K in one launch. Each block leaves its sums in the workspace, and the last to arrive adds
 * them all, in a fixed order, so that results repeat. Only that block gets true. It sets the tile's
 * counter back to zero for the next launch. */
FUNCTION bool combine_splits(float *sums, EXCHANGED float *workspace, GLOBAL int *counters,
                             SHARED float *is_last, int threads) {
#if SPLIT_K > 1
    unsigned tile = BLOCK_INDEX / SPLIT_K, floats = threads * TM * TN;
    EXCHANGED float *first = workspace + (tile * SPLIT_K * floats + 4 * THREAD_INDEX);
    EXCHANGED float *own = first + BLOCK_INDEX % SPLIT_K * floats;
    UNROLLED(i, TM * TN / 4) STORE(EXCHANGED, 4, own + 4 * i * threads, sums + 4 * i);
    DEVICE_FENCE();
    GLOBAL_BARRIER();
    if (THREAD_INDEX == 0) {
        bool last = INCREMENT(counters + tile) == SPLIT_K - 1;
        if (last) counters[tile] = 0;
        *is_last = last;
        DEVICE_FENCE();
    }
    GLOBAL_BARRIER();
    if (*is_last == 0) return false;
    /* Small tiles read several splits at a time, to have enough loads in flight. */
    const int together = LESSER(SPLIT_K, GREATER(64 / (TM * TN), 1));
    UNROLLED(i, TM * TN) sums[i] = 0;
#pragma unroll 1
    for (int split = 0; split < SPLIT_K; split += together) {
        UNROLLED(next, together) UNROLLED(i, TM * TN / 4) {
            float values[4];
            LOAD(EXCHANGED, 4, values, first + (split + next) * floats + 4 * i * threads);
            UNROLLED(j, 4) sums[4 * i + j] += values[j];
        }
    }
#endif
    return true;
}

/* The image is NHWC, the weights are (size_y, size_x, channels / groups, filters), and the output
 * is NHWC. The padding is on both sides, and is not stored. */
#define CONVOLUTION_PARAMETERS                                                                  \
    GLOBAL float *RESTRICT output, GLOBAL const float *RESTRICT image,                          \
        GLOBAL const float *RESTRICT weights, GLOBAL float *workspace, GLOBAL int *counters,    \
        unsigned batch, unsigned height, unsigned width, unsigned channels, unsigned filters,   \
        unsigned groups, unsigned size_y, unsigned size_x, unsigned stride_y,                   \
        unsigned stride_x, unsigned padding_y, unsigned padding_x, unsigned dilation_y,         \
        unsigned dilation_x
