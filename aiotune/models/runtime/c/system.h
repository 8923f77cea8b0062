/* What the runtime needs from the operating system. posix.c and windows.c each give all of it. */
#ifndef AIO_SYSTEM_H
#define AIO_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
typedef DWORD aio_thread;
typedef SRWLOCK aio_mutex;
typedef CONDITION_VARIABLE aio_condition;
#define AIO_NEW_MUTEX SRWLOCK_INIT
#define AIO_NEW_CONDITION CONDITION_VARIABLE_INIT
#else
#include <pthread.h>
typedef pthread_t aio_thread;
typedef pthread_mutex_t aio_mutex;
typedef pthread_cond_t aio_condition;
#define AIO_NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define AIO_NEW_CONDITION PTHREAD_COND_INITIALIZER
#endif

#define AIO_MESSAGE_BYTES 2048
#define AIO_WORKER_STACK_BYTES ((size_t)8 << 20)

/* Memory. */

size_t aio_page_size(void);
/* Zeros, in huge pages where the system has them. NULL on failure. */
void *aio_map(size_t bytes);
/* Gives back whole pages at the end of a mapping. */
bool aio_unmap_end(void *start, size_t bytes);
void aio_unmap(void *start, size_t bytes);
/* The most that a call may need. The system may grant more, and then kill the process for it. */
int64_t aio_memory_limit(void);

/* Files. Each failure sets `errno`. */

typedef struct {
    bool is_regular;
    int64_t size;
    size_t modified; /* A digest of the time at which the file was last written. */
} aio_file_status;

int aio_open(const char *path);
void aio_close(int descriptor);
bool aio_stat(int descriptor, aio_file_status *status);
/* How many bytes were read, or -1. */
int64_t aio_read_at(int descriptor, void *to, size_t bytes, size_t offset);
/* Maps a file to read, and stores a descriptor of it in `kept`. NULL if it must be copied. */
void *aio_map_file(int descriptor, size_t bytes, int *kept);

/* Libraries. */

/* The path of the library that holds this code, to be freed. NULL on failure. */
char *aio_own_path(void);
/* NULL on failure, and then `aiotune_error` says why. */
void *aio_load_library(const char *path);
void *aio_find_symbol(void *library, const char *name);
void aio_unload_library(void *library);

/* Threads. */

/* This thread's own AIO_MESSAGE_BYTES, which hold an empty string at first. */
char *aio_message(void);
/* How many cores this thread may use. `digest` tells one set of them from another. */
size_t aio_usable_cores(uint64_t *digest);
double aio_seconds(void);

/* Comes before any use of the pool. `aio_forget_workers` is then called in each forked child. */
void aio_prepare_pool(void);
/* Runs `aio_work` in a new thread. This library then stays loaded while the process lives. */
bool aio_start_worker(void *argument);
aio_thread aio_this_thread(void);
void aio_yield(void);
/* Leaves the core to others for well under a millisecond. */
void aio_sleep_briefly(void);

void aio_lock(aio_mutex *mutex);
void aio_unlock(aio_mutex *mutex);
void aio_wait(aio_condition *condition, aio_mutex *mutex);
void aio_signal(aio_condition *condition);

#endif
