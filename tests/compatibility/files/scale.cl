#include "factor.h"

__kernel void scale(__global float *to, __global const float *from, __local float *tile, int n) {
    int i = get_global_id(0);
    tile[get_local_id(0)] = 0;
    if (i < n) to[i] = FACTOR * from[i];
}
