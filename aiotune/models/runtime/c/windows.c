/* system.h for Windows 7 and later. Paths are in UTF-8.
 *
 * A descriptor is a HANDLE, which has 32 significant bits. Those of the C library cannot be used,
 * as a program and a DLL may each have a C library of their own.
 */
#include "internal.h"

#ifdef _WIN32

#define LONGEST_PATH 32768

/* Sets `errno` for the system's last error, and returns -1. */
static int fail_as_posix(void) {
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_NAME: errno = ENOENT; break;
    case ERROR_ACCESS_DENIED:
    case ERROR_SHARING_VIOLATION: errno = EACCES; break;
    case ERROR_INVALID_HANDLE: errno = EBADF; break;
    case ERROR_NOT_ENOUGH_MEMORY: errno = ENOMEM; break;
    default: errno = EIO;
    }
    return -1;
}

size_t aio_page_size(void) { return 4096; }

void *aio_map(size_t bytes) {
    void *start = VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!start) errno = ENOMEM;
    return start;
}

bool aio_unmap_end(void *start, size_t bytes) { return VirtualFree(start, bytes, MEM_DECOMMIT); }

void aio_unmap(void *start, size_t bytes) {
    (void)bytes;
    VirtualFree(start, 0, MEM_RELEASE);
}

int64_t aio_memory_limit(void) {
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    int64_t limit = PTRDIFF_MAX / 2;
    return GlobalMemoryStatusEx(&memory) ? AIO_MIN_OF(limit, (int64_t)memory.ullTotalPhys) : limit;
}

/* The absolute path in UTF-16, to be freed. */
static wchar_t *wide_path(const char *path) {
    wchar_t *absolute = malloc(2 * LONGEST_PATH * sizeof *absolute);
    if (!absolute) {
        SetLastError(ERROR_NOT_ENOUGH_MEMORY);
        return NULL;
    }
    wchar_t *given = absolute + LONGEST_PATH;
    if (MultiByteToWideChar(CP_UTF8, 0, path, -1, given, LONGEST_PATH)) {
        DWORD length = GetFullPathNameW(given, LONGEST_PATH, absolute, NULL);
        if (length > 0 && length < LONGEST_PATH) return absolute;
    }
    free(absolute);
    SetLastError(ERROR_INVALID_NAME);
    return NULL;
}

int aio_open(const char *path) {
    wchar_t *wide = wide_path(path);
    if (!wide) return fail_as_posix();
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    HANDLE file = CreateFileW(wide, GENERIC_READ, sharing, NULL, OPEN_EXISTING, 0, NULL);
    int descriptor = file == INVALID_HANDLE_VALUE ? fail_as_posix() : HandleToLong(file);
    free(wide);
    return descriptor;
}

void aio_close(int descriptor) { CloseHandle(LongToHandle(descriptor)); }

bool aio_stat(int descriptor, aio_file_status *status) {
    LARGE_INTEGER size;
    if (!GetFileSizeEx(LongToHandle(descriptor), &size)) {
        fail_as_posix();
        return false;
    }
    bool is_regular = GetFileType(LongToHandle(descriptor)) == FILE_TYPE_DISK;
    *status = (aio_file_status){is_regular, size.QuadPart, 0};
    return true;
}

int64_t aio_read_at(int descriptor, void *to, size_t bytes, size_t offset) {
    OVERLAPPED place = {0};
    place.Offset = (DWORD)offset;
    place.OffsetHigh = (DWORD)((uint64_t)offset >> 32);
    DWORD count;
    if (ReadFile(LongToHandle(descriptor), to, (DWORD)bytes, &count, &place)) return count;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : fail_as_posix();
}

/* Windows lets nobody replace a file that is mapped, so a model in use could not be updated. */
void *aio_map_file(int descriptor, size_t bytes, int *kept) {
    (void)descriptor, (void)bytes, (void)kept;
    return NULL;
}

static HMODULE own_module(DWORD flags) {
    HMODULE module = NULL;
    flags |= GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS;
    GetModuleHandleExW(flags, (const void *)&aio_own_code, &module);
    return module;
}

char *aio_own_path(void) {
    HMODULE module = own_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
    wchar_t *wide = malloc(LONGEST_PATH * sizeof *wide);
    char *path = NULL;
    if (module && wide && GetModuleFileNameW(module, wide, LONGEST_PATH)) {
        int bytes = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
        if (bytes > 0 && (path = malloc((size_t)bytes)))
            WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, bytes, NULL, NULL);
    }
    free(wide);
    return path;
}

void *aio_load_library(const char *path) {
    wchar_t *wide = wide_path(path);
    HMODULE library = wide ? LoadLibraryW(wide) : NULL;
    if (!library)
        aio_fail(AIOTUNE_BAD_FILE, "Cannot load %s: Windows error %lu.", path, GetLastError());
    free(wide);
    return library;
}

void *aio_find_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

void aio_unload_library(void *library) { FreeLibrary(library); }

/* MinGW's `_Thread_local` would need libgcc's and winpthreads' DLLs. */
static DWORD message_slot = FLS_OUT_OF_INDEXES;

static void WINAPI free_message(void *message) { free(message); }

__attribute__((constructor)) static void take_message_slot(void) {
    message_slot = FlsAlloc(free_message);
}

__attribute__((destructor)) static void return_message_slot(void) { FlsFree(message_slot); }

char *aio_message(void) {
    static char shared[AIO_MESSAGE_BYTES]; /* For when a thread cannot have its own. */
    char *message = FlsGetValue(message_slot);
    if (!message && (message = calloc(AIO_MESSAGE_BYTES, 1)) &&
        !FlsSetValue(message_slot, message)) {
        free(message);
        message = NULL;
    }
    return message ? message : shared;
}

size_t aio_usable_cores(uint64_t *digest) {
    DWORD_PTR allowed, all;
    *digest = 0;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != all)
        return (size_t)AIO_MAX_OF(__builtin_popcountll(allowed), 1);
    return AIO_MAX_OF(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), 1);
}

double aio_seconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (double)now.QuadPart / (double)frequency.QuadPart;
}

void aio_prepare_pool(void) {}

static DWORD WINAPI run_worker(void *argument) {
    aio_work(argument);
    return 0;
}

bool aio_start_worker(void *argument) {
    if (!own_module(GET_MODULE_HANDLE_EX_FLAG_PIN)) return false;
    DWORD flags = STACK_SIZE_PARAM_IS_A_RESERVATION;
    HANDLE thread = CreateThread(NULL, AIO_WORKER_STACK_BYTES, run_worker, argument, flags, NULL);
    if (thread) CloseHandle(thread);
    return thread;
}

aio_thread aio_this_thread(void) { return GetCurrentThreadId(); }

void aio_yield(void) { SwitchToThread(); }

/* The shortest `Sleep` may take 16 ms. */
void aio_sleep_briefly(void) { SwitchToThread(); }

void aio_lock(aio_mutex *mutex) { AcquireSRWLockExclusive(mutex); }

void aio_unlock(aio_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

void aio_wait(aio_condition *condition, aio_mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}

void aio_signal(aio_condition *condition) { WakeConditionVariable(condition); }

#endif
