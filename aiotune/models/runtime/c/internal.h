/* What the runtime's files share. They are compiled as one unit, for the baseline CPU. */
#ifndef AIO_INTERNAL_H
#define AIO_INTERNAL_H

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#ifdef _WIN32
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0601
#define __USE_MINGW_ANSI_STDIO 1 /* Microsoft's older printf lacks %zu. */
#define AIOTUNE_API __declspec(dllexport)
#endif

#include <errno.h>
#include <fenv.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "aiotune.h"
#include "program.h"
#include "system.h"

#define AIO_LINE 64
#define AIO_HUGE_PAGE ((size_t)2 << 20)
#define AIO_MAX_STAGES 8
#define AIO_MAX_THREADS 256
#define AIO_KEPT_WORKSPACES 256

#define AIO_MIN_OF(a, b) ((a) < (b) ? (a) : (b))
#define AIO_MAX_OF(a, b) ((a) > (b) ? (a) : (b))
#define AIO_ROUND_UP(size, unit) (((size) + (unit)-1) / (unit) * (unit))

/* Kernels, and the table of them that backend/link.py writes for each library. */

typedef void aio_kernel(void *const *arrays, const int64_t *sizes, void *shared, void *scratch,
                        int64_t stage, int64_t begin, int64_t end);

typedef struct {
    const char *identity;
    aio_kernel *const *kernels;
} aio_code;

extern const aio_code aio_own_code;

typedef struct {
    int64_t shared, scratch, stage_count, items[AIO_MAX_STAGES];
} aio_kernel_plan;

enum { AIO_INDEX_FAULT = 1, AIO_DIVISION_FAULT = 2 };

typedef struct {
    int64_t code, value, bound;
} aio_fault;

/* errors.c */

#ifdef __MINGW_PRINTF_FORMAT
#define AIO_PRINTF(text, first) __attribute__((format(__MINGW_PRINTF_FORMAT, text, first)))
#else
#define AIO_PRINTF(text, first) __attribute__((format(printf, text, first)))
#endif

AIO_PRINTF(2, 3) aiotune_status aio_fail(aiotune_status status, const char *format, ...);
AIO_PRINTF(1, 2) void aio_append(const char *format, ...);
void aio_append_shape(const int64_t *shape, size_t rank);
void aio_append_inputs(const aiotune_model *model, const aiotune_tensor *inputs, aio_list which);
aiotune_status aio_cannot_read(const char *name);
aiotune_status aio_fail_with_fault(const aio_fault *fault);

/* cpu.c */

bool aio_cpu_lacks(const char *feature);

#ifdef __x86_64__
typedef uint32_t aio_float_mode; /* MXCSR, which MinGW's `fesetenv` does not reset. */
#else
typedef fenv_t aio_float_mode;
#endif

/* Rounds to nearest and keeps subnormals from now on. Returns the mode that this thread had. */
aio_float_mode aio_reset_float_mode(void);
void aio_restore_float_mode(aio_float_mode mode);

/* pool.c. `aio_stage` is part of the interface between libraries. */

typedef struct {
    aio_kernel *kernel;
    void *const *arrays;
    const int64_t *sizes;
    char *shared, *scratch;
    size_t scratch_stride, threads, cores;
    int64_t stage, items;
    aio_fault fault;
    uint64_t affinity;
} aio_stage;

void aio_run_stage(aio_stage *stage);
void aio_work(void *worker);
void aio_forget_workers(void);

/* memory.c */

typedef struct {
    char *start;
    size_t capacity, recent_peak, recent_calls;
} aio_arena;

bool aio_arena_fit(aio_arena *arena, size_t bytes);
void aio_arena_free(aio_arena *arena);

/* kernel.c */

typedef struct {
    size_t threads, cores;
    uint64_t affinity; /* A digest of the cores that the caller may use. */
} aio_team;

aio_team aio_team_of(size_t threads);
int64_t aio_plan_kernel(aio_kernel *kernel, const int64_t *sizes, size_t threads,
                        aio_kernel_plan *plan);
aio_fault aio_run_kernel(aio_kernel *kernel, const aio_kernel_plan *plan, void *const *arrays,
                         const int64_t *sizes, char *memory, aio_team team);

/* file.c */

typedef struct {
    char *name;
    int descriptor; /* -1 if the file was copied. */
    char *start;
    size_t size, weights, program, directory;
    uint64_t weights_checksum;
    _Atomic size_t modified; /* A digest of the time at which the file was last written. */
} aio_file;

aiotune_status aio_file_open(aio_file *file, int descriptor, const char *name);
aiotune_status aio_file_require_unchanged(aio_file *file);
void aio_file_close(aio_file *file);

/* workspace.c */

typedef struct {
    const aio_variant *variant; /* NULL for a piece, and for a kernel that is left out. */
    aio_kernel_plan plan;
} aio_step_plan;

/* All that one call writes. It keeps the plan of its last call. */
typedef struct {
    int64_t *values; /* Of the nodes. */
    int64_t *offsets; /* Of the planned buffers. */
    aio_step_plan *steps;
    void **arrays; /* This and the next two hold the arguments of one step. */
    int64_t *sizes;
    aiotune_tensor *tensors;
    bool has_sizes, has_steps;
    size_t threads, choice; /* What the steps were planned for. */
    int64_t buffer_bytes, output_bytes, kernel_bytes;
    aio_arena arena;
    size_t last_call;
} aio_workspace;

aio_workspace *aio_workspace_take(aiotune_model *model);
void aio_workspace_return(aiotune_model *model, aio_workspace *workspace);
void aio_workspace_free(aio_workspace *workspace);

/* plan.c */

aiotune_status aio_plan_sizes(const aiotune_model *model, aio_workspace *workspace,
                              const aiotune_tensor *inputs);
aiotune_status aio_plan_steps(const aiotune_model *model, aio_workspace *workspace,
                              const aiotune_tensor *inputs, size_t threads, size_t choice);
const int64_t *aio_values(const aiotune_model *model, aio_workspace *workspace, aio_list sizes);

/* model.c */

struct aiotune_model {
    aio_file file;
    void *other_library; /* The handle of the library with the kernels, if it is not this one. */
    const aio_code *code;
    aio_header *header;
    const aio_node *nodes;
    const aio_check *checks;
    const aio_port *inputs, *outputs;
    const aio_buffer *buffers;
    const aio_variant *variants;
    const aio_step *steps;
    const int64_t *words;
    const char *strings;
    aiotune_port *ports; /* The inputs, then the outputs. */
    const aio_step *first_piece;
    size_t most_arguments;
    int64_t memory_limit;
    _Atomic size_t calls;
    _Atomic(aio_workspace *) idle[AIO_KEPT_WORKSPACES];
};

#endif
