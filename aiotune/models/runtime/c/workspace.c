/* A model's idle workspaces. They belong to no thread, and no lock guards them, so neither a thread
 * that ends nor a fork can lose more than the one that it holds. */
#include "internal.h"

/* A workspace that this many calls have passed over is left from a burst, and is freed. */
#define IDLE_CALLS 256

void aio_workspace_free(aio_workspace *workspace) {
    if (!workspace) return;
    aio_arena_free(&workspace->arena);
    free(workspace->values);
    free(workspace->offsets);
    free(workspace->steps);
    free(workspace->arrays);
    free(workspace->sizes);
    free(workspace->tensors);
    free(workspace);
}

static aio_workspace *new_workspace(const aiotune_model *model) {
    const aio_header *header = model->header;
    aio_workspace *made = calloc(1, sizeof *made);
    if (!made) return NULL;
#define ALLOCATE(field, count) (made->field = calloc((size_t)(count) + 1, sizeof *made->field))
    if (ALLOCATE(values, header->nodes.count) && ALLOCATE(offsets, header->buffers.count) &&
        ALLOCATE(steps, header->step_count) && ALLOCATE(arrays, model->most_arguments) &&
        ALLOCATE(sizes, model->most_arguments) && ALLOCATE(tensors, model->most_arguments))
        return made;
#undef ALLOCATE
    aio_workspace_free(made);
    return NULL;
}

static aio_workspace *take_slot(aiotune_model *model, size_t slot) {
    return atomic_load(&model->idle[slot]) ? atomic_exchange(&model->idle[slot], NULL) : NULL;
}

static void keep(aiotune_model *model, aio_workspace *workspace) {
    for (size_t slot = 0; slot < AIO_KEPT_WORKSPACES; slot++) {
        aio_workspace *empty = NULL;
        if (atomic_compare_exchange_strong(&model->idle[slot], &empty, workspace)) return;
    }
    aio_workspace_free(workspace);
}

/* NULL if there is no memory. */
aio_workspace *aio_workspace_take(aiotune_model *model) {
    aio_workspace *workspace = NULL;
    for (size_t slot = 0; slot < AIO_KEPT_WORKSPACES && !workspace; slot++)
        workspace = take_slot(model, slot);
    return workspace ? workspace : new_workspace(model);
}

void aio_workspace_return(aiotune_model *model, aio_workspace *workspace) {
    size_t call = workspace->last_call = atomic_fetch_add(&model->calls, 1) + 1;
    keep(model, workspace);
    if (call % IDLE_CALLS) return;
    for (size_t slot = 0; slot < AIO_KEPT_WORKSPACES; slot++) {
        if (!(workspace = take_slot(model, slot))) continue;
        if (workspace->last_call + IDLE_CALLS <= call) aio_workspace_free(workspace);
        else keep(model, workspace);
    }
}
