/* A CUDA driver that does nothing, but for describing one GPU and counting launches. */
#include <stdint.h>
#include <string.h>

int64_t launches;

static int nothing(void) { return 0; }
static int zero(int *out) { return *out = 0; }
static int one(int *out) { return *out = 1, 0; }
static int version(int *out) { return *out = 99000, 0; }
static int name(char *out) { return strcpy(out, "a driver that does nothing"), 0; }
static int capacity(uint64_t *out) { return *out = 1ull << 36, 0; }
static int is_capturing(void *stream, int *out) { return *out = 0; }
static int launch(void) { return launches++, 0; }

/* Also serves for handles. Nothing reads what it points to. */
static int allocate(uint64_t *out) {
    static uint64_t next = 1ull << 44;
    return *out = next += 1 << 20, 0;
}

/* By the numbers of CUdevice_attribute: an sm_80 with memory pools. */
static int attribute(int *out, int which) {
    static const int values[116] = {
        [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [10] = 32, [75] = 8, [97] = 163 << 10, [115] = 1,
    };
    return *out = which < 116 ? values[which] : 0, 0;
}

static const struct { const char *name; void *function; } functions[] = {
    {"cuDriverGetVersion", version},
    {"cuDeviceGetCount", one},
    {"cuDeviceGet", zero},
    {"cuDeviceGetName", name},
    {"cuDeviceGetAttribute", attribute},
    {"cuDeviceTotalMem", capacity},
    {"cuDevicePrimaryCtxRetain", allocate},
    {"cuMemPoolCreate", allocate},
    {"cuMemAlloc", allocate},
    {"cuMemAllocFromPoolAsync", allocate},
    {"cuModuleLoadData", allocate},
    {"cuModuleGetFunction", allocate},
    {"cuStreamIsCapturing", is_capturing},
    {"cuLaunchKernel", launch},
};

int cuGetProcAddress_v2(const char *wanted, void **out, int version, uint64_t flags, int *found) {
    *out = nothing;
    for (size_t at = 0; at < sizeof functions / sizeof *functions; at++)
        if (!strcmp(wanted, functions[at].name)) *out = functions[at].function;
    return 0;
}
