/* system.h for Linux, macOS and other POSIX systems. */
#include "internal.h"

#ifndef _WIN32
#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define AIO_GOLDEN_RATIO 0x9e3779b97f4a7c15u

size_t aio_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* Maps a file, or zeros if `descriptor` is -1, at the start of a huge page. */
static void *map_aligned(size_t bytes, int protection, int descriptor) {
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    size_t page = aio_page_size(), slack = bytes < AIO_HUGE_PAGE ? 0 : AIO_HUGE_PAGE;
    if (bytes > SIZE_MAX - 2 * AIO_HUGE_PAGE) return NULL;
    bytes = AIO_ROUND_UP(bytes, page);
    char *reserved = mmap(NULL, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return NULL;
    size_t skipped = slack ? -(uintptr_t)reserved % AIO_HUGE_PAGE : 0;
    char *start = mmap(reserved + skipped, bytes, protection, flags | MAP_FIXED, descriptor, 0);
    if (start == MAP_FAILED) {
        munmap(reserved, bytes + slack);
        return NULL;
    }
    if (skipped) munmap(reserved, skipped);
    if (slack) munmap(start + bytes, slack - skipped);
#ifdef MADV_HUGEPAGE
    if (slack) madvise(start, bytes, MADV_HUGEPAGE);
#endif
    return start;
}

void *aio_map(size_t bytes) { return map_aligned(bytes, PROT_READ | PROT_WRITE, -1); }

bool aio_unmap_end(void *start, size_t bytes) { return munmap(start, bytes) == 0; }

void aio_unmap(void *start, size_t bytes) { munmap(start, bytes); }

int64_t aio_memory_limit(void) {
    int64_t limit = PTRDIFF_MAX / 2, pages = sysconf(_SC_PHYS_PAGES);
    if (pages > 0) limit = AIO_MIN_OF(limit, pages * (int64_t)aio_page_size());
#ifdef __linux__
    static const char *const container_limits[] = {"/sys/fs/cgroup/memory.max",
                                                   "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
    for (size_t i = 0; i < sizeof container_limits / sizeof *container_limits; i++) {
        FILE *file = fopen(container_limits[i], "re");
        int64_t bytes;
        if (!file) continue;
        if (fscanf(file, "%" SCNd64, &bytes) == 1) limit = AIO_MIN_OF(limit, bytes);
        fclose(file);
    }
#endif
    return limit;
}

int aio_open(const char *path) { return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); }

void aio_close(int descriptor) { close(descriptor); }

bool aio_stat(int descriptor, aio_file_status *status) {
    struct stat found;
    if (fstat(descriptor, &found)) return false;
#ifdef __APPLE__
    struct timespec time = found.st_mtimespec;
#else
    struct timespec time = found.st_mtim;
#endif
    size_t modified = (size_t)time.tv_sec * 1000000000u + (size_t)time.tv_nsec;
    *status = (aio_file_status){S_ISREG(found.st_mode), found.st_size, modified};
    return true;
}

int64_t aio_read_at(int descriptor, void *to, size_t bytes, size_t offset) {
    return pread(descriptor, to, bytes, (off_t)offset);
}

void *aio_map_file(int descriptor, size_t bytes, int *kept) {
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return NULL;
    void *start = map_aligned(bytes, PROT_READ, copy);
    if (!start) {
        close(copy);
        return NULL;
    }
#ifdef MADV_POPULATE_READ
    madvise(start, bytes, MADV_POPULATE_READ);
#endif
    *kept = copy;
    return start;
}

char *aio_own_path(void) {
    Dl_info library;
    return dladdr(&aio_own_code, &library) ? strdup(library.dli_fname) : NULL;
}

void *aio_load_library(const char *path) {
    char *absolute = realpath(path, NULL);
    void *library = absolute ? dlopen(absolute, RTLD_NOW | RTLD_LOCAL) : NULL;
    const char *reason = absolute ? dlerror() : strerror(errno);
    if (!library) aio_fail(AIOTUNE_BAD_FILE, "Cannot load %s: %s.", path, reason);
    free(absolute);
    return library;
}

void *aio_find_symbol(void *library, const char *name) { return dlsym(library, name); }

void aio_unload_library(void *library) { dlclose(library); }

char *aio_message(void) {
    static _Thread_local char message[AIO_MESSAGE_BYTES];
    return message;
}

size_t aio_usable_cores(uint64_t *digest) {
    *digest = 0;
#ifdef __linux__
    cpu_set_t allowed;
    uint64_t words[sizeof allowed / sizeof *digest];
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        memcpy(words, &allowed, sizeof words);
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            *digest = *digest * AIO_GOLDEN_RATIO + words[i];
        return (size_t)CPU_COUNT(&allowed);
    }
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

double aio_seconds(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now); /* Its CLOCK_MONOTONIC counts whole microseconds. */
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void pin_library_and_watch_forks(void) {
    Dl_info library;
    if (dladdr(&aio_own_code, &library))
        dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    pthread_atfork(NULL, NULL, aio_forget_workers);
}

void aio_prepare_pool(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, pin_library_and_watch_forks);
}

static void *run_worker(void *argument) {
#ifdef __APPLE__
    pthread_setname_np("aiotune");
#endif
    aio_work(argument);
    return NULL;
}

/* Workers block all signals, so that the program's own threads get them. */
bool aio_start_worker(void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, AIO_WORKER_STACK_BYTES);
    pthread_t thread;
    bool has_started = pthread_create(&thread, &attributes, run_worker, argument) == 0;
#ifdef __linux__
    if (has_started) pthread_setname_np(thread, "aiotune");
#endif
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

aio_thread aio_this_thread(void) { return pthread_self(); }

void aio_yield(void) { sched_yield(); }

void aio_sleep_briefly(void) { nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL); }

void aio_lock(aio_mutex *mutex) { pthread_mutex_lock(mutex); }

void aio_unlock(aio_mutex *mutex) { pthread_mutex_unlock(mutex); }

void aio_wait(aio_condition *condition, aio_mutex *mutex) { pthread_cond_wait(condition, mutex); }

void aio_signal(aio_condition *condition) { pthread_cond_signal(condition); }

#endif
