/* A direct fp32 convolution of one image, channels last. The knobs arrive as macros:
 *
 *   VL            floats in a vector
 *   PX, NV        the register tile: PX output pixels by NV vectors of filters
 *   GROUP         pixels that are finished for every filter before the next ones begin
 *   DEPTH         steps of the sum that a group takes at a time, to keep their weights in cache
 *   UNROLL        steps in one turn of the inner loop
 *
 * image    [side][side][channels], padded already
 * weights  [filters / 64][size][size][channels][64]
 * output   [out_side][out_side][filters]
 */
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)

typedef float vec __attribute__((vector_size(4 * VL), aligned(4), may_alias));

/* Add `steps` terms to the sums of PX pixels. Under one row of a filter, the image is contiguous. */
static inline void tile(float *output, int filters, int pixels, const float *image,
                        const int *corners, const float *weights, int steps, int first) {
    vec sum[PX][NV];
    UNROLLED(PX) for (int x = 0; x < PX; x++)
        UNROLLED(NV) for (int v = 0; v < NV; v++)
            sum[x][v] = first || x >= pixels ? (vec){0} : ((vec *)(output + x * filters))[v];
    UNROLLED(UNROLL) for (long step = 0; step < steps; step++)
        UNROLLED(PX) for (int x = 0; x < PX; x++)
            UNROLLED(NV) for (int v = 0; v < NV; v++)
                sum[x][v] += image[corners[x] + step] * ((const vec *)(weights + step * 64))[v];
    UNROLLED(PX) for (int x = 0; x < PX; x++)
        UNROLLED(NV) for (int v = 0; v < NV; v++)
            if (x < pixels) ((vec *)(output + x * filters))[v] = sum[x][v];
}

void conv2d(float *output, const float *image, const float *weights, int side, int channels,
            int filters, int size, int stride) {
    enum { SPAN = (GROUP + PX - 1) / PX * PX };
    int out_side = (side - size) / stride + 1, total = out_side * out_side, run = size * channels;
    for (int start = 0; start < total; start += SPAN) {
        int count = MIN(SPAN, total - start), corners[SPAN];
        for (int x = 0; x < SPAN; x++) {
            int pixel = MIN(start + x, total - 1); /* The last tile repeats its last pixel. */
            corners[x] = (pixel / out_side * side + pixel % out_side) * stride * channels;
        }
        for (int f = 0; f < filters; f += NV * VL)
            for (int row = 0; row < size; row++)
                for (int done = 0; done < run; done += DEPTH)
                    for (int x = 0; x < count; x += PX)
                        tile(output + (start + x) * filters + f, filters, count - x,
                             image + row * side * channels + done, corners + x,
                             weights + ((f / 64 * size + row) * run + done) * 64 + f % 64,
                             MIN(DEPTH, run - done), row == 0 && done == 0);
    }
}
