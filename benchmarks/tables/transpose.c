/* Transposes each of `batch` matrices. A tile is TI rows by TJ columns, and is cut into square
 * blocks of side BLOCK. The inner loop runs along the output's rows if BY_OUTPUT is 1. */
#define MIN(x, y) ((x) < (y) ? (x) : (y))

static inline void copy(float *restrict out, const float *restrict in, long rows, long columns,
                        long height, long width) {
    for (long outer = 0; outer < (BY_OUTPUT ? width : height); outer++)
        for (long inner = 0; inner < (BY_OUTPUT ? height : width); inner++) {
            long i = BY_OUTPUT ? inner : outer, j = BY_OUTPUT ? outer : inner;
            out[j * rows + i] = in[i * columns + j];
        }
}

void kernel(float *out, const float *in, const float *unused, long batch, long rows, long columns) {
    for (; batch--; out += rows * columns, in += rows * columns)
        for (long i0 = 0; i0 < rows; i0 += TI)
            for (long j0 = 0; j0 < columns; j0 += TJ)
                for (long i = i0; i < MIN(i0 + TI, rows); i += BLOCK)
                    for (long j = j0; j < MIN(j0 + TJ, columns); j += BLOCK) {
                        float *to = out + j * rows + i;
                        const float *from = in + i * columns + j;
                        if (i + BLOCK <= rows && j + BLOCK <= columns)
                            copy(to, from, rows, columns, BLOCK, BLOCK);
                        else
                            copy(to, from, rows, columns, MIN(BLOCK, rows - i),
                                 MIN(BLOCK, columns - j));
                    }
}
