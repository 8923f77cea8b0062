/* Runs a model's steps in order. */
#include "internal.h"

typedef struct {
    aiotune_model *model;
    aio_workspace *workspace;
    const aiotune_tensor *inputs, *outputs;
    const aiotune_options *options;
    aio_team team;
} model_call;

static aiotune_status no_workspace(void) {
    return aio_fail(AIOTUNE_NO_MEMORY, "There is no memory for a call of the model.");
}

static void *address_of(const model_call *call, int64_t index) {
    const aio_buffer *buffer = &call->model->buffers[index];
    switch (buffer->kind) {
    case AIO_INPUT: return call->inputs[buffer->place].data;
    case AIO_OUTPUT: return call->outputs[buffer->place].data;
    case AIO_WEIGHTS: return call->model->file.start + call->model->file.weights + buffer->place;
    case AIO_PLANNED: return call->workspace->arena.start + call->workspace->offsets[index];
    default: return NULL;
    }
}

static aiotune_status check_outputs(const model_call *call) {
    const aiotune_model *model = call->model;
    for (int64_t i = 0; i < model->header->outputs.count; i++) {
        const aio_port *port = &model->outputs[i];
        const aiotune_tensor *given = &call->outputs[i];
        const int64_t *sizes = model->words + port->shape.start, *values = call->workspace->values;
        bool fits = given->rank == (size_t)port->rank;
        for (size_t axis = 0; fits && axis < given->rank; axis++)
            fits = given->shape[axis] == values[sizes[axis]];
        if (fits || port->rank < 0) continue;
        aio_fail(AIOTUNE_BAD_INPUT, "Output '%s' has shape ", model->strings + port->name);
        aio_append_shape(given->shape, given->rank);
        aio_append(", but these inputs give [");
        for (int64_t axis = 0; axis < port->rank; axis++)
            aio_append("%s%" PRId64, axis ? ", " : "", values[sizes[axis]]);
        aio_append("].");
        return AIOTUNE_BAD_INPUT;
    }
    return AIOTUNE_OK;
}

static aiotune_status run_piece(const model_call *call, const aio_step *step,
                                const int64_t *sizes) {
    aiotune_tensor *tensors = call->workspace->tensors;
    for (int64_t i = 0; i < step->arrays.count; i++) {
        size_t rank = (size_t)call->model->words[step->ranks.start + i];
        tensors[i] = (aiotune_tensor){call->workspace->arrays[i], sizes, rank};
        sizes += rank;
    }
    const aiotune_tensor *outputs = tensors + step->arrays.count - step->output_count;
    if (call->options->fallback(call->options->context, (size_t)step->piece, tensors, outputs) == 0)
        return AIOTUNE_OK;
    return aio_fail(AIOTUNE_FALLBACK_FAILED, "The callback failed to run %s.",
                    call->model->strings + step->name);
}

static aiotune_status run_layer(const model_call *call, const aio_step *step,
                                const aio_step_plan *planned, const int64_t *sizes) {
    const aiotune_model *model = call->model;
    const aio_workspace *workspace = call->workspace;
    aio_fault fault = aio_run_kernel(model->code->kernels[planned->variant->kernel], &planned->plan,
                                     workspace->arrays, sizes,
                                     workspace->arena.start + workspace->buffer_bytes, call->team);
    if (!fault.code) return AIOTUNE_OK;
    const char *name = model->strings + step->name;
    aiotune_status status = aio_fail_with_fault(&fault);
    aio_append(", in the layer '%s'.", *name ? name : model->strings + planned->variant->task);
    if (step->inputs.count) {
        aio_append(" It comes from ");
        aio_append_inputs(model, call->inputs, step->inputs);
        aio_append(".");
    }
    return status;
}

static void trace_value(const model_call *call, const aio_step *step) {
    const aiotune_model *model = call->model;
    const int64_t *sizes = aio_values(model, call->workspace, step->shown);
    char *output = call->workspace->arrays[step->arrays.count - 1];
    size_t rank = (size_t)step->shown.count / 2;
    aiotune_value value = {
        .name = model->strings + step->name,
        .dtype = model->strings + step->shown_dtype,
        .tensor = {output + call->workspace->values[step->shown_offset], sizes, rank},
        .strides = sizes + rank,
    };
    call->options->trace(call->options->context, &value);
}

static aiotune_status run_steps(const model_call *call) {
    const aiotune_model *model = call->model;
    aiotune_timing *timings = call->options->timings;
    int64_t count = model->header->step_count;
    for (int64_t i = 0; i < count; i++) {
        const aio_step *step = &model->steps[(int64_t)call->options->choice * count + i];
        const aio_step_plan *planned = &call->workspace->steps[i];
        if (timings) timings[i] = (aiotune_timing){NULL, 0};
        if (step->piece < 0 && !planned->variant) continue;
        double start = timings ? aio_seconds() : 0;
        for (int64_t j = 0; j < step->arrays.count; j++)
            call->workspace->arrays[j] = address_of(call, model->words[step->arrays.start + j]);
        const int64_t *sizes = aio_values(model, call->workspace, step->sizes);
        aiotune_status status =
            planned->variant ? run_layer(call, step, planned, sizes) : run_piece(call, step, sizes);
        if (status) return status;
        if (timings) {
            aio_text task = planned->variant ? planned->variant->task : step->name;
            timings[i] = (aiotune_timing){model->strings + task, aio_seconds() - start};
        }
        if (call->options->trace && step->shown_offset >= 0) trace_value(call, step);
    }
    return AIOTUNE_OK;
}

aiotune_status aiotune_run(aiotune_model *model, const aiotune_tensor *inputs,
                           const aiotune_tensor *outputs, const aiotune_options *options) {
    static const aiotune_options defaults;
    if (!options) options = &defaults;
    if (options->choice >= (size_t)model->header->choice_count)
        return aio_fail(AIOTUNE_BAD_INPUT, "The library has no choice %zu.", options->choice);
    if (model->first_piece && !options->fallback)
        return aio_fail(AIOTUNE_FALLBACK_FAILED,
                        "%s cannot run alone: load it with aiotune.models.load, or give a fallback "
                        "callback. Its first part without kernels is %s.",
                        model->file.name, model->strings + model->first_piece->name);
    aiotune_status status = aio_file_require_unchanged(&model->file);
    if (status) return status;
    size_t threads = options->threads ? options->threads : (size_t)model->header->threads;
    aio_team team = aio_team_of(threads);
    model_call call = {model, aio_workspace_take(model), inputs, outputs, options, team};
    if (!call.workspace) return no_workspace();
    /* Kernels run in the default mode on every thread, so results do not depend on the split. */
    aio_float_mode callers_mode = aio_reset_float_mode();
    status = aio_plan_sizes(model, call.workspace, inputs);
    if (!status) status = check_outputs(&call);
    if (!status)
        status = aio_plan_steps(model, call.workspace, inputs, team.threads, options->choice);
    if (!status) status = run_steps(&call);
    aio_restore_float_mode(callers_mode);
    aio_workspace_return(model, call.workspace);
    return status;
}

aiotune_status aiotune_output_shapes(aiotune_model *model, const aiotune_tensor *inputs,
                                     int64_t *sizes) {
    aio_workspace *workspace = aio_workspace_take(model);
    if (!workspace) return no_workspace();
    aiotune_status status = aio_plan_sizes(model, workspace, inputs);
    for (int64_t i = 0; i < model->header->outputs.count && !status; i++) {
        aio_list shape = model->outputs[i].shape;
        for (int64_t axis = 0; axis < shape.count; axis++)
            *sizes++ = workspace->values[model->words[shape.start + axis]];
    }
    aio_workspace_return(model, workspace);
    return status;
}
