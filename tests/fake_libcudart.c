/* A FAKE of CUDA's runtime library, over fake_libcuda.c, for TVM. The real one accepts no fake driver.
 *
 * As documented, setting a device or using its memory makes its context; asking about it does not.
 */
#include <stddef.h>
#include <string.h>

int cuInit(unsigned), cuDeviceGetCount(int *), cuDeviceGet(int *, int), cuCtxSetCurrent(void *);
int cuDeviceGetAttribute(int *, int, int), cuDevicePrimaryCtxRetain(void **, int);
int cuMemAlloc(void **, size_t), cuMemFree(void *), cuStreamSynchronize(void *);

static int chosen;

int cudaGetDeviceCount(int *count) { return cuInit(0) ?: cuDeviceGetCount(count); }
int cudaGetDevice(int *ordinal) { *ordinal = chosen; return cuInit(0); }

int cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    int handle;
    return cuInit(0) ?: cuDeviceGet(&handle, ordinal) ?: cuDeviceGetAttribute(value, attribute, handle);
}

int cudaSetDevice(int ordinal) {
    int handle;
    void *context;
    return cuInit(0) ?: cuDeviceGet(&handle, chosen = ordinal)
        ?: cuDevicePrimaryCtxRetain(&context, handle) ?: cuCtxSetCurrent(context);
}

int cudaMalloc(void **address, size_t size) { return cudaSetDevice(chosen) ?: cuMemAlloc(address, size); }
int cudaFree(void *address) { return cudaSetDevice(chosen) ?: address ? cuMemFree(address) : 0; }
int cudaStreamSynchronize(void *stream) { return cudaSetDevice(chosen) ?: cuStreamSynchronize(stream); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, void *stream) {
    memcpy(to, from, size);
    return cudaSetDevice(chosen);
}

int cudaMemGetInfo(size_t *free, size_t *all) { *free = *all = 16 << 20; return cudaSetDevice(chosen); }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
const char *cudaGetErrorName(int error) { return "cudaErrorFake"; }
const char *cudaGetErrorString(int error) { return "an error of the fake"; }

#define UNSUPPORTED(name) int name(void) { return 801; }
UNSUPPORTED(cudaEventCreate) UNSUPPORTED(cudaEventDestroy) UNSUPPORTED(cudaEventElapsedTime)
UNSUPPORTED(cudaEventRecord) UNSUPPORTED(cudaEventSynchronize) UNSUPPORTED(cudaFreeHost)
UNSUPPORTED(cudaGetDeviceProperties) UNSUPPORTED(cudaGraphDestroy) UNSUPPORTED(cudaGraphExecDestroy)
UNSUPPORTED(cudaGraphInstantiate) UNSUPPORTED(cudaGraphLaunch) UNSUPPORTED(cudaMallocHost)
UNSUPPORTED(cudaMemcpyPeerAsync) UNSUPPORTED(cudaStreamBeginCapture)
UNSUPPORTED(cudaStreamCreate) UNSUPPORTED(cudaStreamCreateWithFlags) UNSUPPORTED(cudaStreamDestroy)
UNSUPPORTED(cudaStreamEndCapture) UNSUPPORTED(cudaStreamWaitEvent)
