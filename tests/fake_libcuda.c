/* A FAKE of NVIDIA's driver library, so that the real bindings have something to call.
 *
 * It holds callers to the driver API's signatures and rules, but cannot run a binary. Whatever is
 * launched, it acts as `scale<WAY>` of tests/kinds.py would, with WAY read from the kernel's name.
 * Its clock is made up: 1 ms for each block, and 1 s for each memset.
 *
 * FAKE_GPUS names its GPUs, with commas between them; "Name:90" gives a compute capability other
 * than 8.6. As in a cloud machine, they share one PCI bus. FAKE_VERSION is its CUDA version, and
 * FAKE_MODE its compute mode. FAKE_LOG is a file that it tells of its work.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE,
       INVALID_IMAGE = 200, INVALID_CONTEXT, NO_BINARY_FOR_GPU = 209, INVALID_PTX = 218,
       UNSUPPORTED_PTX_VERSION = 222, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
       ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };
enum { SHARED, PROHIBITED = 2, EXCLUSIVE_PROCESS };
enum { FINE, SLOW, WRONG, CRASH, HANG, OVERRUN, MEDDLE, BROKEN, ADD, CONSTANT };

typedef struct { char *image; size_t size; int way, dynamic; float constant[4]; } Module;
typedef struct { double ms; long recorded; } Event;

static char names[8][64];
static int shown[8], capabilities[8], count, device = -1, current, sticky, allocations;
static struct { char *start; size_t size; } memory[4096];
static double clock_ms;
static long recorded, finished;

#define READY if (!current) return INVALID_CONTEXT; if (sticky) return sticky

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void tell(const char *what, double start, size_t amount) {
    FILE *log = getenv("FAKE_LOG") ? fopen(getenv("FAKE_LOG"), "a") : 0;
    if (!log) return;
    fprintf(log, "%s %d %d %f %f %zu\n", what, getpid(), device, start, now(), amount);
    fclose(log);
}

static int owned(const char *start, size_t size) {
    for (int at = 0; at < allocations; at++)
        if (start >= memory[at].start && start + size <= memory[at].start + memory[at].size)
            return 1;
    return 0;
}

static void own(void *start, size_t size) {
    memory[allocations].start = start;
    memory[allocations++].size = size;
}

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int cuInit(unsigned flags) {
    char *list = strdup(getenv("FAKE_GPUS")), *visible = getenv("CUDA_VISIBLE_DEVICES");
    int all = count = 0;
    for (char *name = strtok(list, ","); name; name = strtok(0, ","), all++) {
        capabilities[all] = 86;
        sscanf(name, "%63[^:]:%d", names[all], &capabilities[all]);
    }
    if (!visible) for (; count < all; count++) shown[count] = count;
    else for (char *word = strtok(strdup(visible), ","); word; word = strtok(0, ","))
        shown[count++] = atoi(word);
    return flags ? INVALID_VALUE : count ? OK : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    *version = setting("FAKE_VERSION", 13000);
    return OK;
}

int cuDeviceGetCount(int *found) { *found = count; return OK; }

int cuDeviceGet(int *handle, int ordinal) {
    if (ordinal >= count) return INVALID_DEVICE;
    *handle = shown[ordinal];
    return OK;
}

int cuDeviceGetName(char *name, int length, int handle) {
    snprintf(name, length, "%s", names[handle]);
    return OK;
}

int cuDeviceGetUuid(char *uuid, int handle) { memset(uuid, handle, 16); return OK; }

int cuDeviceGetAttribute(int *value, int attribute, int handle) {
    const int known[][2] = {
        {1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {5, 2147483647}, {6, 65535}, {7, 65535},
        {9, 65536}, {20, setting("FAKE_MODE", SHARED)}, {33, 0}, {34, 0x1B + handle}, {38, 1 << 20},
        {50, 0}, {75, capabilities[handle] / 10}, {76, capabilities[handle] % 10}, {97, 101376}};
    for (size_t at = 0; at < sizeof known / sizeof *known; at++)
        if (known[at][0] == attribute) { *value = known[at][1]; return OK; }
    return INVALID_VALUE;
}

/* In exclusive mode, a GPU belongs to the first process with a context, until that process ends. */
static int is_available(int handle) {
    char path[4096];
    int mode = setting("FAKE_MODE", SHARED);
    snprintf(path, sizeof path, "%s.%d", getenv("FAKE_LOG"), handle);
    if (mode != EXCLUSIVE_PROCESS) return mode != PROHIBITED;
    return !flock(open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600), LOCK_EX | LOCK_NB);
}

int cuDevicePrimaryCtxRetain(void **context, int handle) {
    if (device != handle) {
        if (!is_available(handle)) return tell("refused", now(), handle), DEVICE_UNAVAILABLE;
        device = handle;
        tell("context", now(), 0);
    }
    *context = &device;
    return OK;
}

int cuCtxSetCurrent(void *context) { current = context == &device; return OK; }

int cuMemAlloc(void **address, size_t size) {
    READY;
    if (!size) return INVALID_VALUE;
    if (size > 16 << 20) return OUT_OF_MEMORY;
    own(*address = malloc(size), size);
    return OK;
}

int cuMemFree(char *address) { return owned(address, 1) ? OK : INVALID_VALUE; }

int cuMemcpyHtoD(char *to, const void *from, size_t size) {
    READY;
    return owned(to, size) ? memcpy(to, from, size), OK : INVALID_VALUE;
}

int cuMemcpyDtoH(void *to, const char *from, size_t size) {
    READY;
    return owned(from, size) ? memcpy(to, from, size), OK : INVALID_VALUE;
}

int cuMemcpyDtoDAsync(char *to, const char *from, size_t size, void *stream) {
    return owned(from, size) && !stream ? cuMemcpyHtoD(to, from, size) : INVALID_VALUE;
}

int cuMemsetD8Async(char *to, unsigned char byte, size_t size, void *stream) {
    READY;
    if (!owned(to, size) || stream) return INVALID_VALUE;
    clock_ms += 1000;
    tell("memset", now(), size);
    return OK;
}

/* A binary runs on the later GPUs of its own generation alone. */
static int check_binary(const char *image) {
    int flags = *(int *)(image + 0x30), gpu = capabilities[device];
    int built = (image[8] < 8 ? flags : flags >> 8) & 255; /* Version 8 of the format moved it. */
    tell("binary", now(), built);
    return built / 10 == gpu / 10 && built <= gpu ? OK : NO_BINARY_FOR_GPU;
}

/* PTX runs on any later GPU, if the driver is as new as the compiler that wrote it. */
static int check_ptx(const char *image) {
    int major, minor, built, version;
    const char *release = strstr(image, "release "), *target = strstr(image, ".target sm_");
    if (!release || !target) return INVALID_IMAGE;
    sscanf(release, "release %d.%d", &major, &minor);
    sscanf(target, ".target sm_%d", &built);
    cuDriverGetVersion(&version);
    tell("ptx", now(), built);
    if (1000 * major + 10 * minor > version) return UNSUPPORTED_PTX_VERSION;
    return built <= capabilities[device] ? OK : INVALID_PTX;
}

int cuModuleLoadData(Module **module, const char *image) {
    READY;
    int is_binary = !memcmp(image, "\177ELF", 4);
    int refusal = is_binary ? check_binary(image) : check_ptx(image);
    if (refusal) return refusal;
    *module = calloc(1, sizeof **module);
    /* A binary's names come before its section table. */
    (*module)->size = is_binary ? *(size_t *)(image + 0x28) : strlen(image);
    (*module)->image = memcpy(malloc((*module)->size), image, (*module)->size);
    (*module)->dynamic = 48 << 10;
    return OK;
}

int cuModuleUnload(Module *module) { free(module->image); module->image = 0; return OK; }

static int has(Module *module, const char *name) {
    return memmem(module->image, module->size, name, strlen(name) + (*module->image == 127)) != 0;
}

int cuModuleGetFunction(Module **function, Module *module, const char *name) {
    if (!has(module, name)) return NOT_FOUND;
    module->way = strstr(name, "ILi") ? atoi(strstr(name, "ILi") + 3) : FINE;
    *function = module;
    return OK;
}

int cuModuleGetGlobal(void **address, size_t *size, Module *module, const char *name) {
    if (!has(module, name)) return NOT_FOUND;
    own(*address = module->constant, *size = sizeof module->constant);
    return OK;
}

/* Every kernel is so large that a block may have only 512 threads. */
int cuFuncGetAttribute(int *value, int attribute, Module *function) {
    *value = attribute == 0 ? 512 : 0;
    return attribute > 1 ? INVALID_VALUE : OK;
}

int cuFuncSetAttribute(Module *function, int attribute, int value) {
    function->dynamic = value;
    return attribute == 8 && value <= 101376 ? OK : INVALID_VALUE;
}

int cuLaunchKernel(Module *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, void *stream, void **given,
                   void **extra) {
    READY;
    if (!function->image) return INVALID_HANDLE;
    if (stream || extra || shared > function->dynamic || !(gy * gz * by * bz)) return INVALID_VALUE;
    float *out = *(float **)given[0], *in = *(float **)given[1], factor = *(float *)given[3];
    int n = *(int *)given[2], way = function->way;
    double start = now();
    if (way == CRASH || !owned((char *)out, 4 * n) || !owned((char *)in, 4 * n)) {
        sticky = ILLEGAL_ADDRESS; /* A launch is queued, so only a later call reports it. */
        return OK;
    }
    if (way == CONSTANT) factor = function->constant[1];
    for (int at = 0; at < n && at < gx * bx; at++)
        out[at] = in[at] * factor + (way == WRONG) + (way == ADD ? out[at] : 0);
    if (way == OVERRUN) out[n + 500] = 0;
    if (way == MEDDLE) in[0] = -1;
    if (way == HANG) sleep(45);
    if (getenv("FAKE_MICROSECONDS")) usleep(atoi(getenv("FAKE_MICROSECONDS")));
    clock_ms += gx * gy * gz * (way == SLOW ? 10 : 1);
    tell("launch", start, shared);
    return OK;
}

/* TVM launches by this call. Its kernel acts as `tvm_kernel` of tests/kinds.py would. */
int cuLaunchKernelEx(const unsigned *sizes, Module *function, void **given, void **extra) {
    READY;
    float *out = *(float **)given[0], *in = *(float **)given[1];
    for (size_t at = 0; at < sizes[0] * sizes[3] && owned((char *)&out[at], 4); at++)
        out[at] = 2 * in[at];
    tell("launch", now(), 0);
    return OK;
}

int cuTensorMapEncodeTiled(void) { return NOT_SUPPORTED; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_FAKE"; return OK; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

int cuEventCreate(Event **event, unsigned flags) {
    READY;
    *event = calloc(1, sizeof **event);
    return flags & 2 ? INVALID_VALUE : OK;
}

int cuEventDestroy(Event *event) { free(event); return OK; }

int cuEventRecord(Event *event, void *stream) {
    READY;
    *event = (Event){clock_ms, ++recorded};
    return stream ? INVALID_HANDLE : OK;
}

int cuStreamSynchronize(void *stream) { READY; finished = recorded; return OK; }

int cuEventElapsedTime(float *ms, Event *start, Event *end) {
    if (!start->recorded || !end->recorded) return INVALID_HANDLE;
    *ms = end->ms - start->ms;
    return end->recorded > finished ? NOT_READY : OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, size_t flags, int *found) {
    Dl_info here;
    dladdr(names, &here);
    *function = dlsym(dlopen(here.dli_fname, RTLD_NOW), name);
    if (found) *found = !*function;
    return OK;
}
