/* Runs model.so, whose shapes are fixed, from the bytes of standard input to standard output. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static size_t allocate(const aiotune_port *port, aiotune_tensor *tensor) {
    size_t bytes = port->element_size;
    for (int64_t axis = 0; axis < port->rank; axis++) bytes *= (size_t)port->shape[axis];
    *tensor = (aiotune_tensor){malloc(bytes), port->shape, (size_t)port->rank};
    return bytes;
}

int main(void) {
    aiotune_model *model;
    size_t input_count, output_count;
    if (aiotune_open("model.so", &model)) return fputs(aiotune_error(), stderr), 1;
    const aiotune_port *input_ports = aiotune_inputs(model, &input_count);
    const aiotune_port *output_ports = aiotune_outputs(model, &output_count);
    aiotune_tensor inputs[input_count], outputs[output_count];
    size_t bytes[output_count];
    for (size_t i = 0; i < input_count; i++) {
        size_t wanted = allocate(input_ports + i, inputs + i);
        if (fread(inputs[i].data, 1, wanted, stdin) != wanted) return 2;
    }
    for (size_t i = 0; i < output_count; i++) bytes[i] = allocate(output_ports + i, outputs + i);
    if (aiotune_run(model, inputs, outputs, NULL)) return fputs(aiotune_error(), stderr), 1;
    for (size_t i = 0; i < output_count; i++) fwrite(outputs[i].data, 1, bytes[i], stdout);
    return 0;
}
