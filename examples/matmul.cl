// c = a @ b for square matrices. A work-group of BX x BY stages KT steps of both in local memory,
// and each of its work-items keeps TX x TY sums in registers. Every tile must divide n.
__kernel void matmul(__global float *c, __global const float *a, __global const float *b, int n) {
    __local float a_tile[BY * TY][KT], b_tile[KT][BX * TX];
    int x = get_local_id(0), y = get_local_id(1);
    int left = get_group_id(0) * BX * TX, top = get_group_id(1) * BY * TY;
    float sums[TY][TX] = {{0}};
    for (int k0 = 0; k0 < n; k0 += KT) {
        for (int at = y * BX + x; at < BY * TY * KT; at += BX * BY)
            a_tile[at / KT][at % KT] = a[(top + at / KT) * n + k0 + at % KT];
        for (int at = y * BX + x; at < KT * BX * TX; at += BX * BY)
            b_tile[at / (BX * TX)][at % (BX * TX)] =
                b[(k0 + at / (BX * TX)) * n + left + at % (BX * TX)];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < KT; k++)
            for (int i = 0; i < TY; i++)
                for (int j = 0; j < TX; j++)
                    sums[i][j] += a_tile[y * TY + i][k] * b_tile[k][x * TX + j];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int i = 0; i < TY; i++)
        for (int j = 0; j < TX; j++) c[(top + y * TY + i) * n + left + x * TX + j] = sums[i][j];
}
