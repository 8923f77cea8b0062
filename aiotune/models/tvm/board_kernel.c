/* Wraps the kernel named by KERNEL as the packed function `main`, which TVM's RPC server can load
 * and time. Its arguments are a tensor of the layer's sizes, and then the kernel's arrays. */

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { MAX_STAGES = 8, ALIGNMENT = 64, FAULT_RECORD_BYTES = 64, RANGES_PER_THREAD = 4 };
enum { NONE = 0, TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 }; /* As in TVM's FFI. */

/* These two mirror TVMFFIAny and DLTensor, so that a cross-compiler needs no headers of TVM's. */
typedef struct {
    int32_t type;
    uint32_t padding;
    union { void *pointer; int64_t integer; } value;
} Any;

typedef struct {
    char *data;
    int32_t device_type, device_id, rank;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct { void *barrier; int32_t tasks; } TaskGroup;
typedef struct { int64_t shared_bytes, scratch_bytes, stages, items[MAX_STAGES]; } Plan;

typedef struct {
    void **arrays;
    const int64_t *sizes;
    void *shared;
    int64_t scratch_bytes, stage, items;
    _Atomic int64_t next_item;
    atomic_int failed;
} Call;

void KERNEL(void *const *arrays, const int64_t *sizes, void *shared, void *scratch, int64_t stage,
            int64_t begin, int64_t end);

/* TVM sets these when it loads the library. Its workspaces are pooled for each thread. */
int (*__TVMBackendParallelLaunch)(int (*task)(int, TaskGroup *, void *), void *data, int tasks);
void *(*__TVMBackendAllocWorkspace)(int device, int id, uint64_t bytes, int code, int bits);
int (*__TVMBackendFreeWorkspace)(int device, int id, void *memory);

/* The server defines this. It is weak so that the linker does not look for it. */
__attribute__((weak)) void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

/* Linux kills a process that uses AMX without having asked for its registers. */
__attribute__((constructor)) static void request_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#endif

static void *allocate(int64_t bytes) {
    return __TVMBackendAllocWorkspace(1, 0, (uint64_t)bytes + ALIGNMENT, 1, 8);
}

static void release(void *memory) {
    if (memory) __TVMBackendFreeWorkspace(1, 0, memory);
}

static void *data_of(const Any *argument) {
    if (argument->type == NONE) return NULL;
    const char *object = argument->value.pointer;
    if (argument->type == TENSOR_OBJECT) object += OBJECT_HEADER_BYTES;
    const Tensor *tensor = (const Tensor *)object;
    return tensor->data + tensor->byte_offset;
}

/* Threads take ranges as they come free, since a board's cores may differ in speed. */
static int run_items(int task, TaskGroup *group, void *data) {
    (void)task;
    Call *call = data;
    int64_t ranges = group->tasks > 1 ? (int64_t)group->tasks * RANGES_PER_THREAD : 1;
    int64_t length = (call->items + ranges - 1) / ranges, begin;
    int64_t *scratch = allocate(call->scratch_bytes + FAULT_RECORD_BYTES);
    if (scratch) memset(scratch, 0, FAULT_RECORD_BYTES);
    while (scratch && (begin = atomic_fetch_add(&call->next_item, length)) < call->items) {
        int64_t end = begin + length < call->items ? begin + length : call->items;
        KERNEL(call->arrays, call->sizes, call->shared, scratch, call->stage, begin, end);
    }
    if (!scratch || scratch[0]) call->failed = 1;
    release(scratch);
    return 0;
}

int __tvm_ffi_main(void *self, const Any *arguments, int32_t count, Any *result) {
    (void)self, (void)result;
    void *arrays[count];
    for (int at = 1; at < count; at++) arrays[at - 1] = data_of(&arguments[at]);
    Call call = {.arrays = arrays, .sizes = data_of(&arguments[0])};
    Plan plan;
    KERNEL(NULL, call.sizes, &plan, NULL, -1, 0, 0);
    call.shared = allocate(plan.shared_bytes);
    call.scratch_bytes = plan.scratch_bytes;
    call.failed = !call.shared;
    for (; call.stage < plan.stages && !call.failed; call.stage++) {
        call.items = plan.items[call.stage];
        call.next_item = 0;
        if (call.items == 1) run_items(0, &(TaskGroup){.tasks = 1}, &call);
        else if (call.items > 1 && __TVMBackendParallelLaunch(run_items, &call, 0)) call.failed = 1;
    }
    release(call.shared);
    if (!call.failed) return 0;
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the kernel reported a fault, or had no memory");
    return -1;
}
