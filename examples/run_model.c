/* Runs a compiled model from C, with no Python. Every input is filled with ones.
 *
 *     aiotune compile model.onnx -o model.so --standalone
 *     cc run_model.c -I. model.so -Wl,-rpath,'$ORIGIN' -o run_model
 *     ./run_model 4        # Each open size is 4.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void check(aiotune_status status) {
    if (status == AIOTUNE_OK) return;
    fprintf(stderr, "%s\n", aiotune_error());
    exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (memory) return memory;
    perror("calloc");
    exit(1);
}

static size_t elements_of(const aiotune_tensor *tensor) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

static aiotune_tensor make_input(const aiotune_port *port, int64_t open_size) {
    size_t rank = port->rank < 0 ? 0 : (size_t)port->rank;
    int64_t *shape = allocate(rank, sizeof *shape);
    for (size_t axis = 0; axis < rank; axis++)
        shape[axis] = port->shape[axis] < 0 ? open_size : port->shape[axis];
    aiotune_tensor input = {NULL, shape, rank};
    input.data = allocate(elements_of(&input), port->element_size);
    for (size_t i = 0; i < elements_of(&input); i++) {
        if (strcmp(port->dtype, "float32") == 0) ((float *)input.data)[i] = 1;
        if (strcmp(port->dtype, "int64") == 0) ((int64_t *)input.data)[i] = 1;
    }
    return input;
}

static void print_output(const aiotune_port *port, const aiotune_tensor *output) {
    printf("%s %s[", port->name, port->dtype);
    for (size_t axis = 0; axis < output->rank; axis++)
        printf("%s%lld", axis ? "," : "", (long long)output->shape[axis]);
    printf("]");
    if (strcmp(port->dtype, "float32") == 0)
        for (size_t i = 0; i < elements_of(output) && i < 8; i++)
            printf(" %g", ((float *)output->data)[i]);
    printf("\n");
}

int main(int argc, char **argv) {
    aiotune_model *model;
    check(aiotune_open(NULL, &model));

    size_t input_count, output_count, size_count = 0;
    const aiotune_port *input_ports = aiotune_inputs(model, &input_count);
    const aiotune_port *output_ports = aiotune_outputs(model, &output_count);
    aiotune_tensor *inputs = allocate(input_count, sizeof *inputs);
    aiotune_tensor *outputs = allocate(output_count, sizeof *outputs);
    for (size_t i = 0; i < input_count; i++)
        inputs[i] = make_input(&input_ports[i], argc > 1 ? atoll(argv[1]) : 1);

    for (size_t i = 0; i < output_count; i++)
        size_count += outputs[i].rank = output_ports[i].rank < 0 ? 0 : (size_t)output_ports[i].rank;
    int64_t *sizes = allocate(size_count, sizeof *sizes);
    check(aiotune_output_shapes(model, inputs, sizes));
    for (size_t i = 0, used = 0; i < output_count; used += outputs[i++].rank) {
        outputs[i].shape = sizes + used;
        outputs[i].data = allocate(elements_of(&outputs[i]), output_ports[i].element_size);
    }

    check(aiotune_run(model, inputs, outputs, NULL));

    for (size_t i = 0; i < output_count; i++) {
        print_output(&output_ports[i], &outputs[i]);
        free(outputs[i].data);
    }
    for (size_t i = 0; i < input_count; i++) {
        free(inputs[i].data);
        free((void *)inputs[i].shape);
    }
    free(sizes);
    free(inputs);
    free(outputs);
    aiotune_close(model);
    return 0;
}
