/* Each of a block's THREADS threads scales ITEMS numbers. */
__global__ void scale(float *to, const float *x, int n, float by) {
    for (int turn = 0; turn < ITEMS; turn++) {
        int i = (blockIdx.x * ITEMS + turn) * THREADS + threadIdx.x;
        if (i < n) to[i] = by * x[i];
    }
}
