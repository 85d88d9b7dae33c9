// A stand-in for the HIP runtime. It has one device, whose memory is the host's and which runs no kernel.
// The STAND_IN_ variables describe the device, and each launch adds a line to the file STAND_IN_LOG.
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MEMORY ((size_t)4 << 30)

static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static hipError_t handle(void *out) { *(void **)out = calloc(1, 64); return hipSuccess; }
static hipError_t allocate(void **out, size_t size) { return posix_memalign(out, 256, size) ? hipErrorOutOfMemory : hipSuccess; }
static hipError_t copy(void *to, const void *from, size_t size) { memmove(to, from, size); return hipSuccess; }

const char *hipGetErrorString(hipError_t error) { return "an error of the stand-in"; }
hipError_t hipRuntimeGetVersion(int *version) { *version = number("STAND_IN_VERSION") ?: 71400000; return hipSuccess; }
hipError_t hipDriverGetVersion(int *version) { return hipRuntimeGetVersion(version); }
hipError_t hipGetDeviceCount(int *count) { *count = getenv("STAND_IN_ARCH") != NULL; return *count ? hipSuccess : hipErrorNoDevice; }
hipError_t hipGetDevice(int *device) { *device = 0; return hipSuccess; }
hipError_t hipCtxGetDevice(hipDevice_t *device) { return hipGetDevice(device); }
hipError_t hipDeviceGet(hipDevice_t *device, int ordinal) { return hipGetDevice(device); }
hipError_t hipDevicePrimaryCtxRetain(hipCtx_t *context, hipDevice_t device) { *context = (hipCtx_t)8; return hipSuccess; }
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t device) { strcpy(name, "Stand-in"); return hipSuccess; }
hipError_t hipDeviceGetPCIBusId(char *id, int size, int device) { strcpy(id, "0000:01:00.0"); return hipSuccess; }
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) { *bytes = MEMORY; return hipSuccess; }
hipError_t hipMemGetInfo(size_t *spare, size_t *total) { *spare = *total = MEMORY; return hipSuccess; }
hipError_t hipDeviceGetStreamPriorityRange(int *least, int *most) { *least = *most = 0; return hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *device, int ordinal) {
  *device = (hipDeviceProp_t){
      .name = "Stand-in", .totalGlobalMem = MEMORY, .l2CacheSize = 4 << 20, .regsPerBlock = 65536,
      .sharedMemPerBlock = number("STAND_IN_LDS"), .maxSharedMemoryPerMultiProcessor = number("STAND_IN_LDS"),
      .warpSize = number("STAND_IN_WAVE"), .multiProcessorCount = number("STAND_IN_UNITS"),
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 1024},
      .maxGridSize = {2147483647, 65535, 65535}, .clockRate = 2000000, .memoryClockRate = 1000000, .memoryBusWidth = 4096,
  };
  strcpy(device->gcnArchName, getenv("STAND_IN_ARCH"));
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int ordinal) {
  hipDeviceProp_t device;
  hipGetDeviceProperties(&device, ordinal);
  switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount: *value = device.multiProcessorCount; break;
    case hipDeviceAttributeWarpSize: *value = device.warpSize; break;
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
    case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor: *value = device.sharedMemPerBlock; break;
    case hipDeviceAttributeMaxThreadsPerBlock: *value = device.maxThreadsPerBlock; break;
    case hipDeviceAttributeMaxThreadsPerMultiProcessor: *value = device.maxThreadsPerMultiProcessor; break;
    case hipDeviceAttributeMaxRegistersPerBlock:
    case hipDeviceAttributeMaxRegistersPerMultiprocessor: *value = device.regsPerBlock; break;
    case hipDeviceAttributeMaxGridDimX: *value = device.maxGridSize[0]; break;
    case hipDeviceAttributeMaxGridDimY:
    case hipDeviceAttributeMaxGridDimZ: *value = device.maxGridSize[1]; break;
    case hipDeviceAttributeNumberOfXccs: *value = number("STAND_IN_CHIPLETS"); break;
    default: *value = 0;
  }
  return hipSuccess;
}

hipError_t hipMalloc(void **out, size_t size) { return allocate(out, size); }
hipError_t hipMallocAsync(void **out, size_t size, hipStream_t stream) { return allocate(out, size); }
hipError_t hipExtMallocWithFlags(void **out, size_t size, unsigned flags) { return allocate(out, size); }
hipError_t hipHostMalloc(void **out, size_t size, unsigned flags) { return allocate(out, size); }
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void *from, size_t size, hipStream_t stream) { return copy(to, from, size); }
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t size, hipStream_t stream) { return copy(to, from, size); }

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) { return handle(stream); }
hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority) { return handle(stream); }
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) { return handle(event); }
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void *data) { function(data); return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) { *status = hipStreamCaptureStatusNone; return hipSuccess; }

// A module is the number of the chip that its ELF header names, and a function is that number and a name.
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  const unsigned char *elf = image;
  *module = (hipModule_t)(size_t)elf[48];
  return memcmp(elf, "\177ELF", 4) == 0 && elf[18] == 224 ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  char *text = malloc(strlen(name) + 8);
  sprintf(text, "%s %zu", name, (size_t)module);
  *function = (hipFunction_t)text;
  return hipSuccess;
}

hipError_t hipModuleGetGlobal(hipDeviceptr_t *out, size_t *size, hipModule_t module, const char *name) { return allocate(out, *size = 1 << 20); }
hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) { *value = 0; return hipSuccess; }

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                                 unsigned threads_z, unsigned lds, hipStream_t stream, void **arguments, void **extra) {
  FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
  fprintf(log, "%s %u %u %u\n", (char *)function, x * y * z, threads_x * threads_y * threads_z, lds);
  return fclose(log) ? hipErrorUnknown : hipSuccess;
}
