/* OpenMP's functions for one thread, for a kernel that is compiled without OpenMP.
 *
 * Apple's Clang has no <omp.h>, and other compilers link its functions only with -fopenmp.
 */
#ifdef _OPENMP
#include_next <omp.h>
#elif !defined(AIOTUNE_SERIAL_OMP_H)
#define AIOTUNE_SERIAL_OMP_H

typedef struct { int aiotune_depth; } omp_lock_t;
typedef struct { int aiotune_depth; } omp_nest_lock_t;
typedef enum { omp_sched_static = 1, omp_sched_dynamic, omp_sched_guided, omp_sched_auto } omp_sched_t;
typedef enum {
    omp_proc_bind_false,
    omp_proc_bind_true,
    omp_proc_bind_primary,
    omp_proc_bind_master = omp_proc_bind_primary,
    omp_proc_bind_close,
    omp_proc_bind_spread
} omp_proc_bind_t;

#define AIOTUNE_CONSTANT(name, value) static __inline__ int name(void) { return value; }
#define AIOTUNE_IGNORED(name) static __inline__ void name(int aiotune_value) { (void)aiotune_value; }

AIOTUNE_CONSTANT(omp_get_thread_num, 0)
AIOTUNE_CONSTANT(omp_get_num_threads, 1)
AIOTUNE_CONSTANT(omp_get_max_threads, 1)
AIOTUNE_CONSTANT(omp_get_thread_limit, 1)
AIOTUNE_CONSTANT(omp_get_num_procs, 1)
AIOTUNE_CONSTANT(omp_in_parallel, 0)
AIOTUNE_CONSTANT(omp_in_final, 1)
AIOTUNE_CONSTANT(omp_get_dynamic, 0)
AIOTUNE_CONSTANT(omp_get_nested, 0)
AIOTUNE_CONSTANT(omp_get_cancellation, 0)
AIOTUNE_CONSTANT(omp_get_level, 0)
AIOTUNE_CONSTANT(omp_get_active_level, 0)
AIOTUNE_CONSTANT(omp_get_max_active_levels, 0)
AIOTUNE_CONSTANT(omp_get_max_task_priority, 0)
AIOTUNE_CONSTANT(omp_get_num_places, 0)
AIOTUNE_CONSTANT(omp_get_place_num, -1)
AIOTUNE_CONSTANT(omp_get_team_num, 0)
AIOTUNE_CONSTANT(omp_get_num_teams, 1)
AIOTUNE_CONSTANT(omp_get_num_devices, 0)
AIOTUNE_CONSTANT(omp_get_default_device, 0)
AIOTUNE_CONSTANT(omp_is_initial_device, 1)
AIOTUNE_IGNORED(omp_set_num_threads)
AIOTUNE_IGNORED(omp_set_dynamic)
AIOTUNE_IGNORED(omp_set_nested)
AIOTUNE_IGNORED(omp_set_max_active_levels)
AIOTUNE_IGNORED(omp_set_default_device)

static __inline__ omp_proc_bind_t omp_get_proc_bind(void) { return omp_proc_bind_false; }
static __inline__ int omp_get_team_size(int aiotune_level) { return aiotune_level ? -1 : 1; }
static __inline__ int omp_get_ancestor_thread_num(int aiotune_level) { return aiotune_level ? -1 : 0; }
static __inline__ void omp_set_schedule(omp_sched_t aiotune_kind, int aiotune_chunk) {
    (void)aiotune_kind, (void)aiotune_chunk;
}
static __inline__ void omp_get_schedule(omp_sched_t *aiotune_kind, int *aiotune_chunk) {
    *aiotune_kind = omp_sched_static, *aiotune_chunk = 0;
}

#define AIOTUNE_LOCK(lock, nests)                                                                  \
    static __inline__ void omp_init_##lock(omp_##lock##_t *aiotune_it) {                           \
        aiotune_it->aiotune_depth = 0;                                                             \
    }                                                                                              \
    static __inline__ void omp_destroy_##lock(omp_##lock##_t *aiotune_it) { (void)aiotune_it; }    \
    static __inline__ void omp_set_##lock(omp_##lock##_t *aiotune_it) {                            \
        aiotune_it->aiotune_depth++;                                                               \
    }                                                                                              \
    static __inline__ void omp_unset_##lock(omp_##lock##_t *aiotune_it) {                          \
        aiotune_it->aiotune_depth--;                                                               \
    }                                                                                              \
    static __inline__ int omp_test_##lock(omp_##lock##_t *aiotune_it) {                            \
        return nests || !aiotune_it->aiotune_depth ? ++aiotune_it->aiotune_depth : 0;              \
    }

AIOTUNE_LOCK(lock, 0)
AIOTUNE_LOCK(nest_lock, 1)

/* C's `clock`, under another name, since <time.h> would take names that the kernel may use. */
#define AIOTUNE_TEXT(text) #text
#define AIOTUNE_SYMBOL(prefix, name) AIOTUNE_TEXT(prefix) name
#pragma GCC visibility push(default)
extern long aiotune_clock(void) __asm__(AIOTUNE_SYMBOL(__USER_LABEL_PREFIX__, "clock"));
#pragma GCC visibility pop

#ifdef _WIN32
static __inline__ double omp_get_wtick(void) { return 1e-3; }
#else
static __inline__ double omp_get_wtick(void) { return 1e-6; }
#endif
static __inline__ double omp_get_wtime(void) { return (double)aiotune_clock() * omp_get_wtick(); }

#endif
