/* A libcuda that does nothing but print how it is called, for the real cuda-bindings to load. */
#include <stdio.h>
#include <string.h>

typedef unsigned long long address;
typedef struct { char bytes[64]; } handle;

#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), 0)

static void fill(handle *h) { for (int i = 0; i < 64; i++) h->bytes[i] = i; }
static int intact(handle h) { handle want; fill(&want); return !memcmp(&h, &want, 64); }

static int cuInit(unsigned flags) { return SAY("cuInit %u", flags); }
static int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
static int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal > 1 ? 101 : 0; }
static int cuDevicePrimaryCtxRetain(address *context, int device) { *context = 0xc0; return SAY("cuDevicePrimaryCtxRetain %d", device); }
static int cuCtxPushCurrent(address context) { return SAY("cuCtxPushCurrent %llx", context); }
static int cuCtxPopCurrent(address *context) { *context = 0xc0; return SAY("cuCtxPopCurrent"); }
static int cuMemAlloc(address *at, size_t size) { *at = 0x7f0000000000; return SAY("cuMemAlloc %zu", size); }
static int cuMemFree(address at) { return SAY("cuMemFree %llx", at); }
static int cuIpcGetMemHandle(handle *h, address at) { fill(h); return SAY("cuIpcGetMemHandle %llx", at); }
static int cuIpcOpenMemHandle(address *at, handle h, unsigned flags) { *at = 0x7e0000000000; return SAY("cuIpcOpenMemHandle intact=%d %u", intact(h), flags); }
static int cuIpcCloseMemHandle(address at) { return SAY("cuIpcCloseMemHandle %llx", at); }
static int cuMemcpyAsync(address to, address from, size_t size, address stream) { return SAY("cuMemcpyAsync %llx %llx %zu %llx", to, from, size, stream); }
static int cuEventCreate(address *event, unsigned flags) { *event = 0xe1; return SAY("cuEventCreate %u", flags); }
static int cuEventDestroy(address event) { return SAY("cuEventDestroy %llx", event); }
static int cuIpcGetEventHandle(handle *h, address event) { fill(h); return SAY("cuIpcGetEventHandle %llx", event); }
static int cuIpcOpenEventHandle(address *event, handle h) { *event = 0xe2; return SAY("cuIpcOpenEventHandle intact=%d", intact(h)); }
static int cuEventRecord(address event, address stream) { return SAY("cuEventRecord %llx %llx", event, stream); }
static int cuEventQuery(address event) { return event == 0xe1 ? 0 : event == 0xe2 ? 600 : 700; }

#define OFFER(function) if (!strcmp(name, #function)) *found = function;

int cuGetProcAddress_v2(const char *name, void **found, int version, address flags, int *status) {
    *found = strcmp(name, "cuGetProcAddress") ? NULL : cuGetProcAddress_v2;
    OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain)
    OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent) OFFER(cuMemAlloc) OFFER(cuMemFree)
    OFFER(cuIpcGetMemHandle) OFFER(cuIpcOpenMemHandle) OFFER(cuIpcCloseMemHandle)
    OFFER(cuMemcpyAsync) OFFER(cuEventCreate) OFFER(cuEventDestroy) OFFER(cuIpcGetEventHandle)
    OFFER(cuIpcOpenEventHandle) OFFER(cuEventRecord) OFFER(cuEventQuery)
    return 0;
}
