/* Stands in for libcuda.so.1, so that cuda-tile's real launcher and tuner run with no GPU.
   No kernel runs. One takes as many microseconds as its grid is wide, or with GPU_PREFERS_WIDE
   1,000 less that. GPU_REFUSES is a width whose launch fails, and GPU_NAME the model.
   With GPU_OF_STREAMS, any stream but the default one is on a second GPU of that model.
   Each load and each launch adds a letter to the file GPU_LOG. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, LAUNCH_OUT_OF_RESOURCES = 701, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
struct kernel_node { void *function; unsigned width; };
static unsigned width;
static char contexts[2], *current = contexts, *previous;

static void note(char event) {
    FILE *log = getenv("GPU_LOG") ? fopen(getenv("GPU_LOG"), "a") : NULL;
    if (log) fputc(event, log), fclose(log);
}
static int succeed(void) { return OK; }
static int give_handle(void **handle) { *handle = "handle"; return OK; }
static int give_zero(int *number) { *number = 0; return OK; }

int cuInit(unsigned flags) { return OK; }
int cuDriverGetVersion(int *version) { *version = 13050; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "too many resources"; return OK; }
int cuDeviceGetCount(int *count) { *count = getenv("GPU_OF_STREAMS") ? 2 : 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuCtxGetDevice(int *device) { *device = current - contexts; return OK; }
int cuDeviceGetName(char *name, int length, int device) {
    strcpy(name, getenv(device ? "GPU_OF_STREAMS" : "GPU_NAME") ?: "Mock");
    return OK;
}
int cuDeviceGetAttribute(int *value, int which) {
    *value = which == CAPABILITY_MAJOR ? 9 : which == CAPABILITY_MINOR ? 0 : 1 << 16;
    return OK;
}
int cuPointerGetAttribute(void **value, int which) {
    return which == 1 ? give_handle(value) : give_zero((int *)value);
}
int cuCtxGetCurrent(void **context) { *context = current; return OK; }
int cuCtxSetCurrent(char *context) { current = context; return OK; }
int cuCtxPushCurrent_v2(char *context) { previous = current, current = context; return OK; }
int cuCtxPopCurrent_v2(void **context) { current = previous; return OK; }
int cuStreamGetCtx(void *stream, void **context) {
    *context = contexts + (stream && getenv("GPU_OF_STREAMS"));
    return OK;
}
int cuStreamIsCapturing(void *stream, int *status) { return give_zero(status); }
int cuKernelGetAttribute(int *value) { return give_zero(value); }
int cuLibraryLoadData(void **library) { note('L'); return give_handle(library); }
int cuLibraryGetKernel(void **kernel) { return give_handle(kernel); }
int cuGraphAddKernelNode(void **node, void *graph, void *after, size_t n, struct kernel_node *of) {
    width = of->width;
    return getenv("GPU_REFUSES") && atoi(getenv("GPU_REFUSES")) == width
        ? LAUNCH_OUT_OF_RESOURCES : OK;
}
int cuGraphLaunch(void) { note('r'); return OK; }
int cuEventElapsedTime(float *milliseconds) {
    *milliseconds = (getenv("GPU_PREFERS_WIDE") ? 1000 - width : width) / 1000.0;
    return OK;
}
int cuGetProcAddress_v2(const char *name, void **found) {
    *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: succeed;
    return OK;
}

/* The same library stands in for libnvidia-ml.so.1. */
int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(int *count) { return cuDeviceGetCount(count); }
int nvmlDeviceGetHandleByIndex_v2(int index, long *device) { *device = index; return OK; }
int nvmlDeviceGetName(long device, char *name, int n) { return cuDeviceGetName(name, n, device); }
