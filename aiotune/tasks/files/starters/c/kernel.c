/* Transposes an n x n matrix, a tile of ROWS x COLS at a time. */
void transpose(float *restrict to, const float *restrict x, int n) {
    for (int top = 0; top < n; top += ROWS)
        for (int left = 0; left < n; left += COLS)
            for (int j = left; j < left + COLS; j++)
                for (int i = top; i < top + ROWS; i++)
                    to[j * n + i] = x[i * n + j];
}
