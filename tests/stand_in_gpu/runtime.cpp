// Preloaded in place of CUDA's runtime and driver. Its cards have host memory and run no kernels.
// STAND_IN_CARDS lists their compute capabilities, such as "60 80".

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <vector>

namespace {

const std::vector<int>& cards() {
  static std::istringstream list(getenv("STAND_IN_CARDS"));
  static const std::vector<int> capabilities(std::istream_iterator<int>(list), {});
  return capabilities;
}

// As in CUDA, a thread's current device is that of its context.
thread_local int current = 0;

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(intptr_t{device} + 1); }

template <typename Slot, typename Value>
cudaError_t answer(Slot* slot, Value value) {
  *slot = static_cast<Slot>(value);
  return cudaSuccess;
}

template <typename Slot, typename Value>
CUresult reply(Slot* slot, Value value) {
  *slot = static_cast<Slot>(value);
  return CUDA_SUCCESS;
}

void* const HANDLE = &current;

}  // namespace

extern "C" {

// For the tests to set and read.
size_t free_bytes = size_t{8} << 30;
int device_of_last_launch = -1;

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, cards().size()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
cudaError_t cudaSetDevice(int device) { return answer(&current, device); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  snprintf(properties->name, sizeof properties->name, "stand-in %d", device);
  properties->major = cards()[device] / 10;
  properties->minor = cards()[device] % 10;
  properties->totalGlobalMem = size_t{16} << 30;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = size_t{16} << 30;
  return answer(free, free_bytes);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return answer(memory, aligned_alloc(512, bytes)); }

cudaError_t cudaFree(void* memory) {
  free(memory);
  return cudaSuccess;
}

// All work is done by the time its call returns, so streams and events have nothing to do.
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, HANDLE); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks for the driver's cache of compiled code.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGet(CUdevice* device, int index) { return reply(device, index); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return reply(context, context_of(device)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return reply(context, context_of(current)); }
CUresult cuCtxSetCurrent(CUcontext context) { return reply(&current, reinterpret_cast<intptr_t>(context) - 1); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return reply(module, HANDLE); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return reply(function, HANDLE); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return reply(is_active, 1);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return reply(value, attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? cards()[device] / 10 : 0);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void**, void**) {
  return reply(&device_of_last_launch, current);
}
}
