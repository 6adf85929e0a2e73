/* A stand-in for NVIDIA's driver, as an 8 GiB device of compute capability 8.6.
   Device memory is host memory and launches do nothing. Each module's PTX is saved in $MOCK_CUDA_PTX, if that is set. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEED(statement) { statement; return 0; }
#define NO_OP(name) int name() { return 0; }
#define ALLOCATE(name) int name(void **pointer, size_t size) SUCCEED(*pointer = calloc(size + 1, 1))
#define RELEASE(name) int name(void *pointer) SUCCEED(free(pointer))
#define COPY(name) int name(void *target, const void *source, size_t size) SUCCEED(memmove(target, source, size))
#define HANDLE(name) int name(void **handle) SUCCEED(*handle = &module_count)

static const size_t MEMORY_BYTES = 8ul << 30;
static int module_count;

int cuDeviceGetAttribute(int *value, int attribute) {
  switch (attribute) { /* CUdevice_attribute */
    case 2: *value = 1024; break;    /* MAX_BLOCK_DIM_X */
    case 16: *value = 28; break;     /* MULTIPROCESSOR_COUNT */
    case 75: *value = 8; break;      /* COMPUTE_CAPABILITY_MAJOR */
    case 76: *value = 6; break;      /* COMPUTE_CAPABILITY_MINOR */
    case 97: *value = 101376; break; /* MAX_SHARED_MEMORY_PER_BLOCK_OPTIN */
    case 106: *value = 16; break;    /* MAX_BLOCKS_PER_MULTIPROCESSOR */
    default: *value = 1;
  }
  return 0;
}

int cuModuleLoadDataEx(void **module, const char *ptx) {
  char path[4096];
  *module = &module_count;
  if (!getenv("MOCK_CUDA_PTX")) return 0;
  snprintf(path, sizeof path, "%s/%d.ptx", getenv("MOCK_CUDA_PTX"), module_count++);
  FILE *file = fopen(path, "w");
  return !file || fputs(ptx, file) < 0 || fclose(file);
}

int cuDriverGetVersion(int *version) SUCCEED(*version = 12040)
int cuDeviceGetCount(int *count) SUCCEED(*count = 1)
int cuDeviceGet(int *device) SUCCEED(*device = 0)
int cuDeviceGetName(char *name, int length) SUCCEED(snprintf(name, length, "Mock GPU"))
int cuDeviceTotalMem_v2(size_t *size) SUCCEED(*size = MEMORY_BYTES)
int cuMemGetInfo_v2(size_t *available, size_t *total) SUCCEED(*available = *total = MEMORY_BYTES)
int cuGetErrorName(int error, const char **text) SUCCEED(*text = "mock error")
int cuGetErrorString(int error, const char **text) SUCCEED(*text = "mock error")
int cuPointerGetAttribute() { return 1; } /* an error, which tells Taichi that the pointer is the host's */

HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuCtxGetCurrent) HANDLE(cuModuleGetFunction)
ALLOCATE(cuMemAlloc_v2) ALLOCATE(cuMemAllocAsync) ALLOCATE(cuMemAllocManaged)
RELEASE(cuMemFree_v2) RELEASE(cuMemFreeAsync)
COPY(cuMemcpyHtoD_v2) COPY(cuMemcpyDtoH_v2) COPY(cuMemcpyDtoD_v2) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoHAsync_v2)

NO_OP(cuInit) NO_OP(cuLaunchKernel) NO_OP(cuMemsetD8_v2) NO_OP(cuMemsetD32_v2) NO_OP(cuMemAdvise)
NO_OP(cuCtxCreate_v2) NO_OP(cuCtxSetCurrent) NO_OP(cuCtxSetLimit) NO_OP(cuStreamCreate) NO_OP(cuStreamSynchronize)
NO_OP(cuDeviceGetDefaultMemPool) NO_OP(cuMemPoolSetAttribute) NO_OP(cuFuncGetAttribute) NO_OP(cuFuncSetAttribute)
NO_OP(cuOccupancyMaxActiveBlocksPerMultiprocessor) NO_OP(cuEventCreate) NO_OP(cuEventDestroy) NO_OP(cuEventRecord)
NO_OP(cuEventSynchronize) NO_OP(cuEventElapsedTime) NO_OP(cuImportExternalMemory) NO_OP(cuImportExternalSemaphore)
NO_OP(cuExternalMemoryGetMappedBuffer) NO_OP(cuExternalMemoryGetMappedMipmappedArray) NO_OP(cuMipmappedArrayGetLevel)
NO_OP(cuSurfObjectCreate) NO_OP(cuSignalExternalSemaphoresAsync) NO_OP(cuWaitExternalSemaphoresAsync)
