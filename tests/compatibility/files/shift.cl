__kernel void shift(__global float *to, __global const float *from, __global const float *ramp,
                    __global int *notes, __local float *tile, int n, float by) {
    int first = get_global_id(0) * items;
    for (int i = first; i < first + items; i++)
        if (i < n) to[i] = from[i] + by + ramp[i] - i;
    tile[get_local_id(0)] = 0;
    if (first == 0) notes[0] = items * grid_size_x;
}
