/* Small kernels, written by hand, that show what the runtime does with them. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define SLEEP_A_MILLISECOND() Sleep(1)
#else
#include <time.h>
#define SLEEP_A_MILLISECOND() nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL)
#endif

#define KERNEL(name)                                                                               \
    void name(void *const *arrays, const int64_t *sizes, void *shared, void *scratch,              \
              int64_t stage, int64_t begin, int64_t end)

#define PLAN(...)                                                                                  \
    if (stage < 0) {                                                                               \
        int64_t plan[11] = {__VA_ARGS__};                                                          \
        memcpy(shared, plan, sizeof plan);                                                         \
        return;                                                                                    \
    }

#define EACH(i) for (int64_t i = begin; i < end; i++)
#define FLOATS(index) ((float *)arrays[index])

KERNEL(add) {
    PLAN(0, 64, 1, sizes[0])
    EACH(i) FLOATS(2)[i] = FLOATS(0)[i] + FLOATS(1)[i];
}

KERNEL(subtract) {
    PLAN(0, 64, 1, sizes[0])
    EACH(i) FLOATS(2)[i] = FLOATS(0)[i] - FLOATS(1)[i];
}

/* It reverses through shared memory and scratch, so it needs the barrier and their alignment. */
KERNEL(reverse) {
    PLAN(4 * sizes[0], 68, 2, sizes[0], sizes[0])
    volatile float *own = (float *)scratch + 16, *all = shared;
    EACH(i) {
        *own = stage == 0 ? FLOATS(0)[i] : all[sizes[0] - 1 - i];
        (stage == 0 ? all : FLOATS(1))[i] = *own + ((uintptr_t)shared | (uintptr_t)scratch) % 64;
    }
}

/* The sizes are those of the output and of the table. */
KERNEL(look_up) {
    PLAN(0, 64, 1, sizes[0])
    EACH(i) {
        int64_t index = ((int64_t *)arrays[0])[i];
        if (index < 0 || index >= sizes[1]) memcpy(scratch, (int64_t[]){1, index, sizes[1]}, 24);
        else FLOATS(2)[i] = FLOATS(1)[index];
    }
}

KERNEL(divide) {
    PLAN(0, 64, 1, sizes[0])
    EACH(i) {
        int64_t divisor = ((int64_t *)arrays[0])[i];
        if (divisor == 0) *(int64_t *)scratch = 2;
        else ((int64_t *)arrays[1])[i] = 12 / divisor;
    }
}

/* It fills its output with its second size. */
KERNEL(fill) {
    PLAN(0, 64, 1, sizes[0])
    EACH(i) FLOATS(0)[i] = (float)sizes[1];
}

KERNEL(address) {
    PLAN(0, 64, 1, 1)
    *(int64_t *)arrays[1] = (int64_t)(intptr_t)arrays[0];
}

KERNEL(count_visits) {
    PLAN(0, 64, 1, sizes[0])
    EACH(i) atomic_fetch_add((_Atomic int32_t *)arrays[0] + i, 1);
}

/* Each item adds itself to the first input, and waits until as many have as the second says. It
 * gives 1 if they came within ten seconds, so it shows that items or calls run at once. */
KERNEL(meet) {
    PLAN(0, 64, 1, sizes[0])
    _Atomic int64_t *arrived = arrays[0];
    EACH(i) {
        ++*arrived;
        for (int waits = 0; *arrived < ((int64_t *)arrays[0])[1] && waits < 10000; waits++)
            SLEEP_A_MILLISECOND();
        FLOATS(1)[i] = *arrived >= ((int64_t *)arrays[0])[1];
    }
}

/* The first item to start waits until three quarters of the others are done, and gives 1 if they
 * were. That is more than the other thread's own share. */
KERNEL(stall) {
    PLAN(0, 64, 1, sizes[0])
    _Atomic int64_t *started = arrays[0];
    EACH(i) {
        int is_first = (*started)++ == 0;
        for (int waits = 0; is_first && *started <= sizes[0] * 3 / 4 && waits < 10000; waits++)
            SLEEP_A_MILLISECOND();
        FLOATS(1)[i] = !is_first || *started > sizes[0] * 3 / 4;
    }
}
