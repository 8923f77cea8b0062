/* Each of a group's THREADS work-items scales ITEMS numbers. */
__kernel void scale(__global float *to, __global const float *x, int n, float by) {
    for (int turn = 0; turn < ITEMS; turn++) {
        int i = (get_group_id(0) * ITEMS + turn) * THREADS + get_local_id(0);
        if (i < n) to[i] = by * x[i];
    }
}
