// Whatever is launched, the fake driver computes this.
__constant__ float factors[4];

__global__ void scale(float *to, const float *from, int n, float by) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) to[i] = by * from[i];
}
