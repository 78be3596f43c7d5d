/* Stands in for libcuda.so.1 behind the real bindings: one sm_90 GPU that knows only ELF headers.
   A file in the folder FAULTS switches on the fault of that name. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HAS(fault) (access(FAULTS "/" fault, F_OK) == 0)
enum { OK, OUT_OF_MEMORY = 2, UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_IMAGE = 200,
       NO_BINARY_FOR_GPU = 209, NOT_FOUND = 500, CAPABILITY_MAJOR = 75, NUM_REGS = 4, SM_AT = 49,
       COMPUTE_MODE = 20 };

int cuInit(unsigned flags) { return HAS("gone") || getenv("A_SECRET") ? NO_DEVICE : OK; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Mock"); return OK; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == CAPABILITY_MAJOR ? 9 : which == COMPUTE_MODE && HAS("exclusive") ? 3 : 0;
    return OK;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = "context";
    return HAS("busy") ? UNAVAILABLE : OK;
}
int cuCtxSetCurrent(void *context) { return OK; }
int cuModuleLoadData(void **module, const unsigned char *image) {
    *module = "module";
    static int loads;
    if (loads++ && HAS("worn")) return INVALID_IMAGE;
    if (HAS("stuck")) pause();
    if (HAS("full")) return OUT_OF_MEMORY;
    if (HAS("old")) return INVALID_IMAGE;
    if (image[SM_AT] != 90 && HAS("fragile")) raise(SIGSEGV);
    return image[SM_AT] == 90 ? OK : NO_BINARY_FOR_GPU;
}
int cuMemGetInfo(size_t *free, size_t *total) {
    *total = 100;
    *free = HAS("crowded") ? 10 : 90;
    return OK;
}
int cuModuleUnload(void *module) { return OK; }
int cuModuleGetFunctionCount(unsigned *count, void *module) { *count = 1; return OK; }
int cuModuleEnumerateFunctions(void **functions, unsigned count, void *module) {
    functions[0] = "kernel";
    return OK;
}
int cuFuncLoad(void *function) { return OK; }
int cuFuncGetName(const char **name, void *function) { *name = function; return OK; }
int cuFuncGetAttribute(int *value, int which, void *function) {
    *value = which == NUM_REGS ? 32 : 1024;
    return OK;
}
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return *found ? OK : NOT_FOUND;
}
