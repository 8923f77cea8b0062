/* From the inputs' shapes to every size, each buffer's offset, and each step's variant. */
#include "internal.h"

static aiotune_status check_declared(const aiotune_port *port, const aiotune_tensor *given) {
    if (port->rank < 0) return AIOTUNE_OK;
    bool fits = given->rank == (size_t)port->rank;
    for (size_t axis = 0; fits && axis < given->rank; axis++)
        fits = port->shape[axis] < 0 ? given->shape[axis] >= 0
                                     : given->shape[axis] == port->shape[axis];
    if (fits) return AIOTUNE_OK;
    aio_fail(AIOTUNE_BAD_INPUT, "Input '%s' has shape ", port->name);
    aio_append_shape(given->shape, given->rank);
    aio_append(", but the model was compiled for [");
    for (int64_t axis = 0; axis < port->rank; axis++)
        aio_append("%s%s", axis ? ", " : "", port->size_names[axis]);
    aio_append("].");
    return AIOTUNE_BAD_INPUT;
}

/* Ends a sentence with the inputs that have open sizes. */
static aiotune_status blame_open_inputs(const aiotune_model *model, const aiotune_tensor *inputs,
                                        aiotune_status status) {
    const char *separator = " for";
    for (int64_t i = 0; i < model->header->inputs.count; i++) {
        const aiotune_port *port = &model->ports[i];
        bool is_open = false;
        for (int64_t axis = 0; axis < port->rank; axis++) is_open |= port->shape[axis] < 0;
        if (!is_open) continue;
        aio_append("%s input '%s' of shape ", separator, port->name);
        aio_append_shape(inputs[i].shape, inputs[i].rank);
        separator = ",";
    }
    aio_append(".");
    return status;
}

static aiotune_status refuse_overflow(const aiotune_model *model, const aiotune_tensor *inputs) {
    return blame_open_inputs(model, inputs, aio_fail(AIOTUNE_BAD_INPUT, "A size overflows"));
}

static aiotune_status refuse_bytes(const aiotune_model *model, const aiotune_tensor *inputs,
                                   double bytes) {
    aio_fail(AIOTUNE_NO_MEMORY, "Cannot allocate the %.1f GB that the model needs", bytes * 1e-9);
    return blame_open_inputs(model, inputs, AIOTUNE_NO_MEMORY);
}

/* -1 if the input's size overflows. A negative zero is zero. */
static int64_t count_nonzero(const aiotune_port *port, const aiotune_tensor *input) {
    int64_t elements = 1, count = 0;
    for (size_t axis = 0; axis < input->rank; axis++)
        if (__builtin_mul_overflow(elements, input->shape[axis], &elements)) return -1;
    bool is_float = port->dtype[0] == 'f';
#define COUNT(type)                                                                                \
    for (int64_t i = 0; i < elements; i++)                                                         \
    count += (type)(((const type *)input->data)[i] << is_float) != 0
    if (port->element_size == 1) COUNT(uint8_t);
    else if (port->element_size == 2) COUNT(uint16_t);
    else if (port->element_size == 4) COUNT(uint32_t);
    else COUNT(uint64_t);
#undef COUNT
    return count;
}

/* False on overflow. Division rounds down, and a divisor below 1 counts as 1. */
static bool apply(int64_t op, int64_t left, int64_t right, int64_t *result) {
    if (op == AIO_ADD) return !__builtin_add_overflow(left, right, result);
    if (op == AIO_MULTIPLY) return !__builtin_mul_overflow(left, right, result);
    if (op == AIO_DIVIDE) *result = right <= 1 ? left : left / right - (left % right < 0);
    else *result = op == AIO_MIN ? AIO_MIN_OF(left, right) : AIO_MAX_OF(left, right);
    return true;
}

/* Clears `has_sizes` if anything that the inputs give has changed. False on overflow. */
static bool evaluate(const aiotune_model *model, aio_workspace *workspace,
                     const aiotune_tensor *inputs) {
    int64_t *values = workspace->values, count = model->header->nodes.count, i = 0;
    const aio_node *nodes = model->nodes;
    /* The nodes that read the inputs come first. */
    for (; i < count && (nodes[i].op == AIO_AXIS || nodes[i].op == AIO_COUNT); i++) {
        int64_t input = nodes[i].left;
        int64_t value = nodes[i].op == AIO_AXIS
                            ? inputs[input].shape[nodes[i].right]
                            : count_nonzero(&model->ports[input], &inputs[input]);
        workspace->has_sizes &= value == values[i];
        if ((values[i] = value) < 0) return false;
    }
    if (workspace->has_sizes) return true;
    for (; i < count; i++) {
        aio_node node = nodes[i];
        if (node.op == AIO_CONSTANT) values[i] = node.left;
        else if (!apply(node.op, values[node.left], values[node.right], &values[i])) return false;
    }
    return true;
}

static aiotune_status run_checks(const aiotune_model *model, const int64_t *values,
                                 const aiotune_tensor *inputs) {
    for (int64_t i = 0; i < model->header->checks.count; i++) {
        const aio_check *check = &model->checks[i];
        int64_t left = values[check->left], right = values[check->right];
        if (check->is_equality ? left == right : left <= right) continue;
        aio_fail(AIOTUNE_BAD_INPUT, "The model cannot run on ");
        if (check->inputs.count == 0) aio_append("these inputs");
        aio_append_inputs(model, inputs, check->inputs);
        aio_append(": %s (%" PRId64 " is %s %" PRId64 ").", model->strings + check->reason, left,
                   check->is_equality ? "not" : "more than", right);
        return AIOTUNE_BAD_INPUT;
    }
    return AIOTUNE_OK;
}

static aiotune_status place_buffers(const aiotune_model *model, aio_workspace *workspace,
                                    const aiotune_tensor *inputs) {
    const int64_t *values = workspace->values;
    workspace->buffer_bytes = workspace->output_bytes = 0;
    for (int64_t i = 0; i < model->header->buffers.count; i++) {
        const aio_buffer *buffer = &model->buffers[i];
        if (buffer->kind != AIO_PLANNED && buffer->kind != AIO_OUTPUT) continue;
        int64_t bytes = values[buffer->bytes], offset = 0;
        if (bytes > model->memory_limit) return refuse_bytes(model, inputs, (double)bytes);
        if (buffer->kind == AIO_OUTPUT) {
            workspace->output_bytes += bytes;
        } else {
            for (int64_t j = 0; j < buffer->above.count; j++) {
                int64_t below = model->words[buffer->above.start + j];
                int64_t end = workspace->offsets[below] + values[model->buffers[below].bytes];
                offset = AIO_MAX_OF(offset, AIO_ROUND_UP(end, AIO_LINE));
            }
            workspace->offsets[i] = offset;
            int64_t end = AIO_ROUND_UP(offset + bytes, AIO_LINE);
            workspace->buffer_bytes = AIO_MAX_OF(workspace->buffer_bytes, end);
        }
    }
    int64_t total = workspace->buffer_bytes + workspace->output_bytes;
    return total > model->memory_limit ? refuse_bytes(model, inputs, (double)total) : AIOTUNE_OK;
}

aiotune_status aio_plan_sizes(const aiotune_model *model, aio_workspace *workspace,
                              const aiotune_tensor *inputs) {
    aiotune_status status;
    for (int64_t i = 0; i < model->header->inputs.count; i++)
        if ((status = check_declared(&model->ports[i], &inputs[i]))) return status;
    if (!evaluate(model, workspace, inputs)) {
        workspace->has_sizes = false;
        return refuse_overflow(model, inputs);
    }
    if (workspace->has_sizes) return AIOTUNE_OK;
    workspace->has_steps = false;
    if ((status = run_checks(model, workspace->values, inputs))) return status;
    if ((status = place_buffers(model, workspace, inputs))) return status;
    workspace->has_sizes = true;
    return AIOTUNE_OK;
}

/* The values last until the next call of this function. */
const int64_t *aio_values(const aiotune_model *model, aio_workspace *workspace, aio_list sizes) {
    for (int64_t i = 0; i < sizes.count; i++)
        workspace->sizes[i] = workspace->values[model->words[sizes.start + i]];
    return workspace->sizes;
}

static bool goes_low(const aio_split *split, const int64_t *extents) {
    double value = 1, threshold;
    for (int i = 0; split->extents >> i; i++) {
        int64_t size = extents[i];
        if (!(split->extents >> i & 1)) continue;
        if (split->feature == AIO_PRODUCT || size == 0) {
            value *= (double)size;
        } else {
            int64_t rest = size % split->tile;
            if (split->feature == AIO_PADDING && rest) rest = split->tile - rest;
            value = (double)rest / (double)size;
        }
    }
    memcpy(&threshold, &split->threshold, sizeof threshold);
    return value <= threshold;
}

/* The rule of records/dispatch_rule.py: an exact entry, or else the least sum of penalties. */
static const aio_variant *choose_variant(const aiotune_model *model, aio_workspace *workspace,
                                         const aio_step *step) {
    const aio_variant *variants = model->variants + step->variants.start;
    int64_t count = step->variants.count, penalties[AIO_MAX_VARIANTS] = {0}, best = 0;
    if (count == 1) return variants;
    const int64_t *extents = aio_values(model, workspace, step->extents);
    size_t bytes = (size_t)step->extents.count * sizeof *extents;
    for (int64_t i = 0; i < count; i++)
        if (!memcmp(extents, model->words + variants[i].extents.start, bytes)) return &variants[i];
    for (int64_t tree = 0; tree < step->trees.count; tree++) {
        const int64_t *node = model->words + model->words[step->trees.start + tree];
        while (*node != AIO_LEAF) {
            const aio_split *split = (const aio_split *)node;
            node = model->words + (goes_low(split, extents) ? split->low : split->high);
        }
        for (int64_t i = 0; i < count; i++) penalties[i] += node[1 + i];
    }
    for (int64_t i = 1; i < count; i++)
        if (penalties[i] < penalties[best]) best = i;
    return &variants[best];
}

/* It follows `aio_plan_sizes`, and leaves the arena large enough for the call. */
aiotune_status aio_plan_steps(const aiotune_model *model, aio_workspace *workspace,
                              const aiotune_tensor *inputs, size_t threads, size_t choice) {
    if (!workspace->has_steps || workspace->threads != threads || workspace->choice != choice) {
        int64_t count = model->header->step_count;
        workspace->has_steps = false;
        workspace->kernel_bytes = 0;
        for (int64_t i = 0; i < count; i++) {
            const aio_step *step = &model->steps[(int64_t)choice * count + i];
            aio_step_plan *planned = &workspace->steps[i];
            planned->variant = NULL;
            if (step->piece >= 0 || workspace->values[step->elements] == 0) continue;
            planned->variant = choose_variant(model, workspace, step);
            int64_t bytes = aio_plan_kernel(model->code->kernels[planned->variant->kernel],
                                            aio_values(model, workspace, step->sizes), threads,
                                            &planned->plan);
            if (bytes < 0) return refuse_overflow(model, inputs);
            workspace->kernel_bytes = AIO_MAX_OF(workspace->kernel_bytes, bytes);
        }
        workspace->threads = threads, workspace->choice = choice, workspace->has_steps = true;
    }
    int64_t bytes = workspace->buffer_bytes + workspace->kernel_bytes;
    int64_t total = bytes + workspace->output_bytes;
    if (total > model->memory_limit || !aio_arena_fit(&workspace->arena, (size_t)bytes))
        return refuse_bytes(model, inputs, (double)total);
    return AIOTUNE_OK;
}
