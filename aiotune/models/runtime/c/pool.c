/* The process's thread pool, with static partitioning and work stealing.
 *
 * A caller offers its stage to idle workers, and starts on its own share at once. Whoever finishes
 * a share steals from the end of another. The caller then withdraws the offers that nobody took up,
 * so it never waits for a worker that is asleep or serves another caller.
 */
#include "internal.h"

#ifdef __linux__
#include <sched.h>
#endif

/* Long enough to span the gaps within a call, and between calls in a loop. */
#define SPIN_SECONDS 1e-3
#define SPINS_BETWEEN_YIELDS 256
/* The finest split of a share. More units balance better, and cost more calls of the kernel. */
#define UNITS_PER_SHARE 16

struct job;

typedef struct share {
    /* The units that are left: the first in the low half, and their end in the high half. */
    _Alignas(AIO_LINE) _Atomic uint32_t units;
    _Atomic bool is_done;
    struct job *job;
    struct worker *worker;
} share;

typedef struct job {
    aio_stage *stage;
    share *shares;
    size_t share_count;
    int64_t unit_count;
    aio_thread caller;
    atomic_flag has_fault;
} job;

typedef struct worker {
    _Alignas(AIO_LINE) _Atomic(share *) offer; /* NULL if it is idle, or else `&taken`. */
    _Atomic bool is_asleep;
    aio_mutex mutex;
    aio_condition wake;
} worker;

static share taken;
static worker workers[AIO_MAX_THREADS - 1];
static _Atomic size_t worker_count, caller_count;
static _Atomic bool is_growing;
static _Atomic int waker_core;

static void relax(unsigned spins) {
    if (spins % SPINS_BETWEEN_YIELDS == 0) aio_yield();
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Spins once, and says whether it is time to sleep. `deadline` starts as 0. */
static bool has_spun_enough(unsigned spins, double *deadline) {
    relax(spins);
    if (spins % SPINS_BETWEEN_YIELDS) return false;
    double now = aio_seconds();
    if (*deadline == 0) *deadline = now + SPIN_SECONDS;
    return now > *deadline;
}

static int current_core(void) {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

/* Linux often wakes a thread on its waker's core, and is slow to move it from there. */
static void leave_core(int core) {
#ifdef __linux__
    cpu_set_t allowed, others;
    if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed))
        return;
    others = allowed;
    CPU_CLR(core, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
    (void)core;
}

static void adopt_affinity(aio_thread thread) {
#if defined(__linux__) && !defined(__ANDROID__)
    cpu_set_t allowed;
    if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
    (void)thread;
}

static int64_t first_item(const job *job, int64_t unit) {
    int64_t items = job->stage->items, units = job->unit_count;
    return items / units * unit + items % units * unit / units;
}

/* Takes half of what is left of a share, and runs it. False if nothing is left. */
static bool run_some(job *job, share *from, bool is_own, char *scratch) {
    uint32_t left = atomic_load(&from->units), begin, end, rest;
    do {
        begin = left & 0xffff, end = left >> 16;
        if (begin == end) return false;
        uint32_t count = (end - begin + 1) / 2;
        rest = is_own ? left + count : left - (count << 16);
        if (is_own) end = begin + count;
        else begin = end - count;
    } while (!atomic_compare_exchange_weak(&from->units, &left, rest));
    const aio_stage *stage = job->stage;
    stage->kernel(stage->arrays, stage->sizes, stage->shared, scratch, stage->stage,
                  first_item(job, begin), first_item(job, end));
    return true;
}

static void take_part(share *own) {
    job *job = own->job;
    size_t index = (size_t)(own - job->shares);
    char *scratch = job->stage->scratch + index * job->stage->scratch_stride;
    aio_fault *fault = memset(scratch, 0, AIO_LINE);
    for (size_t i = 0; i < job->share_count; i++) {
        share *from = &job->shares[(index + i) % job->share_count];
        while (!fault->code && run_some(job, from, i == 0, scratch)) {}
    }
    if (fault->code && !atomic_flag_test_and_set(&job->has_fault)) job->stage->fault = *fault;
}

/* Returns whether the worker had to sleep. */
static bool await_offer(worker *self) {
    double deadline = 0;
    for (unsigned spins = 1; !atomic_load(&self->offer); spins++) {
        if (!has_spun_enough(spins, &deadline)) continue;
        aio_lock(&self->mutex);
        atomic_store(&self->is_asleep, true);
        if (!atomic_load(&self->offer)) aio_wait(&self->wake, &self->mutex);
        atomic_store(&self->is_asleep, false);
        aio_unlock(&self->mutex);
        return true;
    }
    return false;
}

void aio_work(void *argument) {
    worker *self = argument;
    aio_reset_float_mode();
    leave_core(atomic_load(&waker_core));
    for (uint64_t affinity = 0;;) {
        if (await_offer(self)) leave_core(atomic_load(&waker_core));
        share *offer = atomic_load(&self->offer);
        if (!offer || !atomic_compare_exchange_strong(&self->offer, &offer, &taken)) continue;
        if (affinity != offer->job->stage->affinity) adopt_affinity(offer->job->caller);
        affinity = offer->job->stage->affinity;
        take_part(offer);
        /* The worker is idle before the caller goes on, so that it can take the next stage. */
        atomic_store(&self->offer, NULL);
        atomic_store(&offer->is_done, true);
    }
}

void aio_forget_workers(void) {
    atomic_store(&worker_count, 0);
    atomic_store(&caller_count, 0);
    atomic_store(&is_growing, false);
}

/* If the system refuses a thread, the stage runs on those that there are. */
static void grow(size_t wanted) {
    if (atomic_exchange(&is_growing, true)) return;
    atomic_store(&waker_core, current_core());
    for (size_t count = atomic_load(&worker_count); count < wanted; count++) {
        workers[count] = (worker){NULL, false, AIO_NEW_MUTEX, AIO_NEW_CONDITION};
        if (!aio_start_worker(&workers[count])) break;
        atomic_store(&worker_count, count + 1);
    }
    atomic_store(&is_growing, false);
}

static void make_offers(job *job) {
    size_t count = atomic_load(&worker_count), next = 1;
    for (worker *worker = workers; worker < workers + count && next < job->share_count; worker++) {
        share *idle = NULL;
        if (!atomic_compare_exchange_strong(&worker->offer, &idle, &job->shares[next])) continue;
        job->shares[next++].worker = worker;
        if (atomic_load(&worker->is_asleep)) {
            atomic_store(&waker_core, current_core());
            aio_lock(&worker->mutex);
            aio_unlock(&worker->mutex);
            aio_signal(&worker->wake);
        }
    }
}

static void await_share(share *offered) {
    share *untaken = offered;
    if (!offered->worker || atomic_compare_exchange_strong(&offered->worker->offer, &untaken, NULL))
        return;
    double deadline = 0;
    for (unsigned spins = 1; !atomic_load(&offered->is_done); spins++)
        if (has_spun_enough(spins, &deadline)) aio_sleep_briefly();
}

__attribute__((used)) void aio_run_in_own_pool(aio_stage *stage) {
    aio_prepare_pool();
    /* Concurrent callers divide the cores among them. */
    size_t callers = atomic_fetch_add(&caller_count, 1) + 1;
    size_t count = AIO_MIN_OF(stage->threads, AIO_MAX_OF(stage->cores / callers, 1));
    if (stage->items < (int64_t)count) count = (size_t)stage->items;
    size_t wanted = count > 1 ? AIO_MIN_OF(callers * (count - 1), AIO_MAX_THREADS - 1) : 0;
    if (atomic_load(&worker_count) < wanted) grow(wanted);

    share shares[count];
    size_t units = count > 1 ? count * UNITS_PER_SHARE : 1;
    if (stage->items < (int64_t)units) units = (size_t)stage->items;
    job job = {stage, shares, count, (int64_t)units, aio_this_thread(), ATOMIC_FLAG_INIT};
    for (size_t i = 0; i < count; i++) {
        uint32_t begin = (uint32_t)(units * i / count), end = (uint32_t)(units * (i + 1) / count);
        shares[i] = (share){begin | end << 16, false, &job, NULL};
    }
    make_offers(&job);
    take_part(&shares[0]);
    for (size_t i = 1; i < count; i++) await_share(&shares[i]);
    atomic_fetch_sub(&caller_count, 1);
}

/* Every library calls the pool of the first one that was loaded, through this pointer. glibc binds
 * a unique symbol once a process, even among libraries that are loaded with RTLD_LOCAL. Its number
 * must rise whenever `aio_stage` changes. */
#ifdef __GLIBC__
extern AIOTUNE_API void (*aiotune_pool_1)(aio_stage *);
__asm__(".pushsection .data\n"
        ".balign 8\n"
        ".weak aiotune_pool_1\n"
        ".type aiotune_pool_1, %gnu_unique_object\n"
        "aiotune_pool_1: .dc.a aio_run_in_own_pool\n"
        ".size aiotune_pool_1, . - aiotune_pool_1\n"
        ".popsection");
#elif defined(_WIN32)
static void (*const aiotune_pool_1)(aio_stage *) = aio_run_in_own_pool;
#else
AIOTUNE_API __attribute__((weak)) void (*aiotune_pool_1)(aio_stage *) = aio_run_in_own_pool;
#endif

void aio_run_stage(aio_stage *stage) {
    if (stage->threads > 1 && stage->items > 1) {
        aiotune_pool_1(stage);
    } else if (stage->items > 0) {
        aio_fault *fault = memset(stage->scratch, 0, AIO_LINE);
        stage->kernel(stage->arrays, stage->sizes, stage->shared, fault, stage->stage, 0,
                      stage->items);
        stage->fault = *fault;
    }
}
