/* Runs the stages of one kernel, for a model or for the tuner. */
#include "internal.h"

aio_team aio_team_of(size_t threads) {
    aio_team team = {1, 1, 0};
    if (threads > 1) {
        team.cores = aio_usable_cores(&team.affinity);
        team.threads = AIO_MIN_OF(AIO_MIN_OF(threads, team.cores), AIO_MAX_THREADS);
    }
    return team;
}

/* Returns the bytes of memory that the kernel needs, or -1 if they overflow. */
int64_t aio_plan_kernel(aio_kernel *kernel, const int64_t *sizes, size_t threads,
                        aio_kernel_plan *plan) {
    const int64_t most = INT64_MAX / (4 * AIO_MAX_THREADS);
    *plan = (aio_kernel_plan){0};
    kernel(NULL, sizes, plan, NULL, -1, 0, 0);
    if (plan->shared < 0 || plan->shared > most || plan->scratch < 0 || plan->scratch > most)
        return -1;
    plan->shared = AIO_ROUND_UP(plan->shared, AIO_LINE);
    plan->scratch = AIO_ROUND_UP(AIO_MAX_OF(plan->scratch, AIO_LINE), AIO_LINE);
    return plan->shared + plan->scratch * (int64_t)threads;
}

aio_fault aio_run_kernel(aio_kernel *kernel, const aio_kernel_plan *plan, void *const *arrays,
                         const int64_t *sizes, char *memory, aio_team team) {
    aio_stage stage = {
        .kernel = kernel,
        .arrays = arrays,
        .sizes = sizes,
        .shared = memory,
        .scratch = memory + plan->shared,
        .scratch_stride = (size_t)plan->scratch,
        .threads = team.threads,
        .cores = team.cores,
        .affinity = team.affinity,
    };
    for (; stage.stage < plan->stage_count && !stage.fault.code; stage.stage++) {
        stage.items = plan->items[stage.stage];
        aio_run_stage(&stage);
    }
    return stage.fault;
}

/* The rest serves runtime/kernel_call.py, and is no part of the public interface. */

typedef struct {
    aio_kernel *kernel;
    void **arrays;
    const int64_t *sizes;
    size_t threads;
    aio_arena arena;
    size_t turn; /* Which copy is next. */
} aio_candidate;

/* Each call finds the next of the `copies` at `position` among its arrays. */
AIOTUNE_API aiotune_status aiotune_time_kernel(aio_candidate *candidate, size_t calls,
                                               size_t position, void *const *copies,
                                               size_t copy_count, double *seconds) {
    aio_team team = aio_team_of(candidate->threads);
    aio_kernel_plan plan;
    int64_t bytes = aio_plan_kernel(candidate->kernel, candidate->sizes, team.threads, &plan);
    if (bytes < 0 || !aio_arena_fit(&candidate->arena, (size_t)bytes))
        return aio_fail(AIOTUNE_NO_MEMORY, "The kernel's memory cannot be allocated.");
    aio_float_mode callers_mode = aio_reset_float_mode();
    void *original = candidate->arrays[position];
    aio_fault fault = {0};
    double start = aio_seconds();
    for (size_t call = 0; call < calls && !fault.code; call++) {
        if (copy_count) candidate->arrays[position] = copies[candidate->turn++ % copy_count];
        fault = aio_run_kernel(candidate->kernel, &plan, candidate->arrays, candidate->sizes,
                               candidate->arena.start, team);
    }
    *seconds = aio_seconds() - start;
    candidate->arrays[position] = original;
    aio_restore_float_mode(callers_mode);
    if (!fault.code) return AIOTUNE_OK;
    aiotune_status status = aio_fail_with_fault(&fault);
    aio_append(".");
    return status;
}

AIOTUNE_API void aiotune_release_kernel(aio_candidate *candidate) {
    aio_arena_free(&candidate->arena);
}
