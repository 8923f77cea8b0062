// A SIDE x SIDE filter over an image that is SIDE - 1 larger each way than the result. A block of
// BX x BY threads makes TX x TY points in each thread, from shared memory if SHARED.
__constant__ float weights[SIDE * SIDE];

__global__ void convolve(float *result, const float *__restrict__ image, int width, int height) {
    const int left = blockIdx.x * BX * TX, top = blockIdx.y * BY * TY, pitch = width + SIDE - 1;
#if SHARED
    extern __shared__ float tile[];
    const int stride = BX * TX + SIDE - 1;
    for (int y = threadIdx.y; y < BY * TY + SIDE - 1 && top + y < height + SIDE - 1; y += BY)
        for (int x = threadIdx.x; x < stride && left + x < pitch; x += BX)
            tile[y * stride + x] = image[(top + y) * pitch + left + x];
    __syncthreads();
#else
    const float *tile = image + top * pitch + left;
    const int stride = pitch;
#endif
#pragma unroll
    for (int point = 0; point < TX * TY; point++) {
        const int x = threadIdx.x + point % TX * BX, y = threadIdx.y + point / TX * BY;
        if (left + x >= width || top + y >= height) continue;
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < SIDE * SIDE; tap++)
            sum += tile[(y + tap / SIDE) * stride + x + tap % SIDE] * weights[tap];
        result[(top + y) * width + left + x] = sum;
    }
}
