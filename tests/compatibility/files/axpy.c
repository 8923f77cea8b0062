void axpy(float *y, double *total, const float *x, const int *steps, const float *offsets,
          int *notes, int n, float a) {
    *total = 0;
    for (int i = 0; i < n; i++) {
        y[i] += a * x[i] + steps[i] + offsets[3];
        *total += steps[i];
    }
    notes[0] = WAY;
}
