/* Uses the parts of the C interface that the example leaves out. It prints a line for each. */
#include <stdio.h>

#include "model.h"

static int negate(void *context, size_t piece, const aiotune_tensor *inputs,
                  const aiotune_tensor *outputs) {
    for (int64_t i = 0; i < outputs[piece].shape[0]; i++)
        ((float *)outputs[piece].data)[i] = (float)-((int64_t *)inputs[piece].data)[i];
    return *(int *)context;
}

static void report(aiotune_status status, float value) {
    if (status) printf("%d %s\n", status, aiotune_error());
    else printf("%g\n", value);
}

int main(void) {
    aiotune_model *own, *other, *none;
    if (aiotune_open("model.so", &own) || aiotune_open("piece.so", &other)) return 1;
    report(aiotune_open("missing.so", &none), 0);
    report(aiotune_open("damaged.so", &none), 0);

    int64_t ids[] = {5}, shape[] = {1}, longer[] = {2};
    float y[1];
    aiotune_tensor input = {ids, shape, 1}, output = {y, shape, 1}, wrong = {y, longer, 1};
    int result = 0;
    aiotune_timing timings[2];
    aiotune_options options = {.fallback = negate, .context = &result, .timings = timings};
    aiotune_status status = aiotune_run(own, &input, &output, NULL);
    report(status, y[0]);
    report(aiotune_run(own, &input, &wrong, NULL), 0);
    report(aiotune_run(other, &input, &output, NULL), 0);
    status = aiotune_run(other, &input, &output, &options);
    report(status, y[0]);
    printf("%zu %s\n", aiotune_step_count(other), timings[1].task);
    result = 1;
    report(aiotune_run(other, &input, &output, &options), 0);
    aiotune_close(other);
    aiotune_close(own);
    aiotune_close(none);
    return 0;
}
