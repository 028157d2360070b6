// Preloaded into a program, this has the NVIDIA driver report a display's watchdog. Once the FIFO that TRAP_FIFO names is
// opened for writing, it also runs a kernel that traps, which leaves the program's CUDA context unusable.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define KERNEL_EXEC_TIMEOUT 17
#define CUDA(name, types, ...) ((int (*) types)find(driver, #name))(__VA_ARGS__)

static void *driver;

static void *find(void *library, const char *name) {
    return ((void *(*)(void *, const char *))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"))(library, name);
}

static int get_attribute(int *value, int attribute, int device) {
    int status = CUDA(cuDeviceGetAttribute, (int *, int, int), value, attribute, device);
    if (attribute == KERNEL_EXEC_TIMEOUT) *value = 1;
    return status;
}

static void *trap(void *fifo) {
    void *context, *module, *kernel;
    open(fifo, O_RDONLY);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CUDA(cuCtxSetCurrent, (void *), context);
    CUDA(cuModuleLoadData, (void **, const char *), &module, ".version 7.0\n.target sm_80\n.address_size 64\n.entry fail() { trap; }");
    CUDA(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "fail");
    CUDA(cuLaunchKernel, (void *, int, int, int, int, int, int, int, void *, void *, void *), kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0);
    CUDA(cuDevicePrimaryCtxRelease_v2, (int), 0);
    return NULL;
}

void *dlsym(void *library, const char *name) {
    if (driver || strcmp(name, "cuDeviceGetAttribute")) return find(library, name);
    pthread_t thread;
    driver = library;
    pthread_create(&thread, NULL, trap, getenv("TRAP_FIFO"));
    return get_attribute;
}
