/* The arena that holds the memory of one call, and follows the sizes of calls. */
#include "internal.h"

/* An arena shrinks to the peak of this many calls, if that is under half of it. */
#define SHRINK_WINDOW 32
/* It shrinks at once if it is this many times too large, and so many bytes. */
#define EXCESS_RATIO 8
#define EXCESS_BYTES ((size_t)64 << 20)

static size_t capacity_for(size_t bytes) {
    size_t unit = bytes > AIO_HUGE_PAGE / 4 ? AIO_HUGE_PAGE : aio_page_size();
    return AIO_ROUND_UP(AIO_MAX_OF(bytes, 1), unit);
}

static void shrink(aio_arena *arena, size_t bytes) {
    size_t capacity = capacity_for(bytes);
    if (capacity < arena->capacity &&
        aio_unmap_end(arena->start + capacity, arena->capacity - capacity))
        arena->capacity = capacity;
}

/* Makes room for one call. What the arena held is lost. */
bool aio_arena_fit(aio_arena *arena, size_t bytes) {
    if (bytes > arena->capacity || !arena->start) {
        aio_arena_free(arena);
        size_t capacity = capacity_for(bytes);
        arena->start = aio_map(capacity);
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
    if (arena->start) aio_unmap(arena->start, arena->capacity);
    *arena = (aio_arena){0};
}
