/* Memory from the system, in huge pages where it has them. */
#include "internal.h"

/* An arena shrinks to the peak of this many calls, if that is under half of it. */
#define SHRINK_WINDOW 32
/* It shrinks at once if it is this many times too large, and so many bytes. */
#define EXCESS_RATIO 8
#define EXCESS_BYTES ((size_t)64 << 20)

/* Maps a file, or zeros if `descriptor` is -1, at the start of a huge page. NULL on failure. */
void *aio_map(size_t bytes, int protection, int descriptor) {
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), slack = bytes < AIO_HUGE_PAGE ? 0 : AIO_HUGE_PAGE;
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

static size_t capacity_for(size_t bytes) {
    size_t unit = bytes > AIO_HUGE_PAGE / 4 ? AIO_HUGE_PAGE : (size_t)sysconf(_SC_PAGESIZE);
    return AIO_ROUND_UP(AIO_MAX_OF(bytes, 1), unit);
}

static void shrink(aio_arena *arena, size_t bytes) {
    size_t capacity = capacity_for(bytes);
    if (capacity < arena->capacity && !munmap(arena->start + capacity, arena->capacity - capacity))
        arena->capacity = capacity;
}

/* Makes room for one call. What the arena held is lost. */
bool aio_arena_fit(aio_arena *arena, size_t bytes) {
    if (bytes > arena->capacity || !arena->start) {
        aio_arena_free(arena);
        size_t capacity = capacity_for(bytes);
        arena->start = aio_map(capacity, PROT_READ | PROT_WRITE, -1);
        if (!arena->start) return false;
        arena->capacity = capacity;
    } else if (arena->capacity / EXCESS_RATIO > bytes && arena->capacity - bytes > EXCESS_BYTES) {
        shrink(arena, bytes);
    }
    arena->recent_peak = AIO_MAX_OF(arena->recent_peak, bytes);
    if (++arena->recent_calls == SHRINK_WINDOW) {
        if (arena->recent_peak < arena->capacity / 2) shrink(arena, arena->recent_peak);
        arena->recent_peak = arena->recent_calls = 0;
    }
    return true;
}

void aio_arena_free(aio_arena *arena) {
    if (arena->start) munmap(arena->start, arena->capacity);
    *arena = (aio_arena){0};
}

/* The most that a call may need. The system may grant more, and then kill the process for it. */
int64_t aio_memory_limit(void) {
    static const char *const container_limits[] = {"/sys/fs/cgroup/memory.max",
                                                   "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
    int64_t limit = PTRDIFF_MAX / 2, pages = sysconf(_SC_PHYS_PAGES);
    if (pages > 0) limit = AIO_MIN_OF(limit, pages * sysconf(_SC_PAGESIZE));
    for (size_t i = 0; i < sizeof container_limits / sizeof *container_limits; i++) {
        FILE *file = fopen(container_limits[i], "re");
        int64_t bytes;
        if (!file) continue;
        if (fscanf(file, "%" SCNd64, &bytes) == 1) limit = AIO_MIN_OF(limit, bytes);
        fclose(file);
    }
    return limit;
}
