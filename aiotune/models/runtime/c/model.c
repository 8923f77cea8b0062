/* Opens, describes and closes a model. */
#include "internal.h"

/* It lets one library's runtime run the kernels of another. */
AIOTUNE_API const aio_code *aiotune_code(void) { return &aio_own_code; }

/* It lets runtime/fallback.py find its pieces, which are stored among the weights. */
AIOTUNE_API const char *aiotune_weights(const aiotune_model *model) {
    return model->file.start + model->file.weights;
}

static bool describe_port(const aiotune_model *model, const aio_port *port, aiotune_port *shown) {
    int64_t *shape = calloc((size_t)port->shape.count + 1, sizeof *shape);
    const char **names = calloc((size_t)port->shape.count + 1, sizeof *names);
    *shown = (aiotune_port){model->strings + port->name, model->strings + port->dtype,
                            (size_t)port->element_size,  port->rank, shape, names};
    if (!shape || !names) return false;
    for (int64_t axis = 0; axis < port->shape.count; axis++) {
        const aio_node *size = &model->nodes[model->words[port->shape.start + axis]];
        shape[axis] = size->op == AIO_CONSTANT ? size->left : -1;
        names[axis] = model->strings + model->words[port->size_names.start + axis];
    }
    return true;
}

/* The program is copied, so that a file that is overwritten cannot change it. */
static bool read_program(aiotune_model *model) {
    size_t bytes = model->file.directory - model->file.program;
    char *copy = malloc(bytes);
    if (!copy) return false;
    const aio_header *header = model->header =
        memcpy(copy, model->file.start + model->file.program, bytes);
#define TABLE(name) (model->name = (const void *)(copy + header->name.start))
    TABLE(nodes), TABLE(checks), TABLE(inputs), TABLE(outputs), TABLE(buffers);
    TABLE(variants), TABLE(steps), TABLE(words), TABLE(strings);
#undef TABLE
    for (const aio_step *step = model->steps; step < model->steps + header->steps.count; step++) {
        int64_t most = step->arrays.count + step->sizes.count + step->extents.count;
        most += step->shown.count;
        model->most_arguments = AIO_MAX_OF(model->most_arguments, (size_t)most);
        if (step->piece >= 0 && !model->first_piece) model->first_piece = step;
    }
    int64_t inputs = header->inputs.count, count = inputs + header->outputs.count;
    if (!(model->ports = calloc((size_t)count + 1, sizeof *model->ports))) return false;
    for (int64_t i = 0; i < count; i++) {
        const aio_port *port = i < inputs ? &model->inputs[i] : &model->outputs[i - inputs];
        if (!describe_port(model, port, &model->ports[i])) return false;
    }
    return true;
}

static aiotune_status require_features(const aiotune_model *model) {
    aiotune_status status = AIOTUNE_OK;
    aio_list needed = model->header->features;
    for (int64_t i = 0; i < needed.count; i++) {
        const char *feature = model->strings + model->words[needed.start + i];
        if (!aio_cpu_lacks(feature)) continue;
        if (status) aio_append(",");
        else
            status = aio_fail(AIOTUNE_UNSUPPORTED_CPU, "%s was compiled for %s, but this CPU lacks",
                              model->file.name, model->strings + model->header->target);
        aio_append(" %s", feature);
    }
    if (status) aio_append(".");
    return status;
}

static aiotune_status find_code(aiotune_model *model, const char *path) {
    const char *identity = model->strings + model->header->identity;
    model->code = &aio_own_code;
    if (strcmp(identity, model->code->identity) && path) {
        if (!(model->other_library = aio_load_library(path))) return AIOTUNE_BAD_FILE;
        const aio_code *(*code)(void);
        *(void **)&code = aio_find_symbol(model->other_library, "aiotune_code");
        if (code) model->code = code();
    }
    if (strcmp(identity, model->code->identity) == 0) return AIOTUNE_OK;
    return aio_fail(AIOTUNE_BAD_FILE, "%s has been replaced since its code was loaded.",
                    model->file.name);
}

static void close_model(aiotune_model *model) {
    if (!model) return;
    for (size_t slot = 0; slot < AIO_KEPT_WORKSPACES; slot++) aio_workspace_free(model->idle[slot]);
    for (aiotune_port *port = model->ports; port && port->name; port++) {
        free((void *)port->shape);
        free((void *)port->size_names);
    }
    free(model->ports);
    free(model->header);
    if (model->other_library) aio_unload_library(model->other_library);
    aio_file_close(&model->file);
    free(model);
}

static aiotune_status open_model(int descriptor, const char *name, const char *path,
                                 aiotune_model **opened) {
    aiotune_model *model = calloc(1, sizeof *model);
    aiotune_status status = model ? aio_file_open(&model->file, descriptor, name) : AIOTUNE_OK;
    if (!status && !(model && read_program(model)))
        status = aio_fail(AIOTUNE_NO_MEMORY, "There is no memory to load %s.", name);
    if (!status) status = require_features(model);
    if (!status) status = find_code(model, path);
    if (status) close_model(model);
    else model->memory_limit = aio_memory_limit();
    *opened = status ? NULL : model;
    return status;
}

aiotune_status aiotune_open(const char *path, aiotune_model **model) {
    char *own_path = NULL;
    *model = NULL;
    if (!path && !(own_path = aio_own_path()))
        return aio_fail(AIOTUNE_BAD_FILE, "The library cannot find its own file. Give its path.");
    const char *name = path ? path : own_path;
    int descriptor = aio_open(name);
    aiotune_status status =
        descriptor < 0 ? aio_cannot_read(name) : open_model(descriptor, name, path, model);
    if (descriptor >= 0) aio_close(descriptor);
    free(own_path);
    return status;
}

aiotune_status aiotune_open_descriptor(int descriptor, const char *name, aiotune_model **model) {
    return open_model(descriptor, name, NULL, model);
}

void aiotune_close(aiotune_model *model) { close_model(model); }

const aiotune_port *aiotune_inputs(const aiotune_model *model, size_t *count) {
    *count = (size_t)model->header->inputs.count;
    return model->ports;
}

const aiotune_port *aiotune_outputs(const aiotune_model *model, size_t *count) {
    *count = (size_t)model->header->outputs.count;
    return model->ports + model->header->inputs.count;
}

size_t aiotune_step_count(const aiotune_model *model) { return (size_t)model->header->step_count; }
