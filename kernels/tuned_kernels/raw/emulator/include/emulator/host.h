// What an extension's host code has of CUDA: launches, and the common calls of the runtime API and
// of torch. It follows torch's headers and the prelude. Every launch has ended when it returns.
#pragma once

#include <map>
#include <stdexcept>
#include <vector>

namespace emulator {

// As `extensions.py` declares them.
struct KnownMemory {
  const char* name;
  void* address;
  unsigned long bytes, item_bytes;
};

struct HostLaunch {
  const char* name;
  const Kernel* kernel;
  void* const* parameters;
  uint3 blocks, threads;
  long shared_bytes;
  const KnownMemory* memory;
  unsigned long memory_count;
};

struct Host {
  bool (*launch)(const HostLaunch*);  // Python sets it, and keeps the error if it returns false.
  void (*end_call)();
};

// The tensors whose addresses this call has taken, and what cudaMalloc has given, by address.
struct Held {
  const char* name;
  at::Tensor tensor;
};
inline std::map<void*, Held> held, allocated;

template <typename T>
T&& noted(const char* name, T&& given) {
  if constexpr (std::is_same_v<std::decay_t<T>, at::Tensor>) {
    if (given.defined() && given.has_storage())
      held[given.storage().mutable_data()] = {name, given};
  }
  return std::forward<T>(given);
}

}  // namespace emulator

extern "C" {
inline __attribute__((used, visibility("default"))) emulator::Host emulator_host = {
    nullptr, [] { emulator::held.clear(); }};
}

namespace emulator {

template <typename Call, typename... Arguments>
void enter(Call call, Arguments... arguments) {
  call(arguments...);
}

inline void launch(HostLaunch launch) {
  std::vector<KnownMemory> memory;
  for (const auto* tensors : {&held, &allocated}) {
    for (const auto& [address, each] : *tensors) {
      memory.push_back(
          {each.name, address, each.tensor.storage().nbytes(), each.tensor.itemsize()});
    }
  }
  launch.memory = memory.data(), launch.memory_count = memory.size();
  if (!emulator_host.launch(&launch)) throw std::runtime_error("a launch failed");
}

// `kernel<<<blocks, threads>>>(x)` becomes `launcher(name, call, blocks, threads)(x)`.
template <typename Call>
auto launcher(const char* name, Call call, dim3 blocks, dim3 threads, long shared_bytes = 0,
              const void* = nullptr) {
  return [=](auto... arguments) {
    static const Kernel kernel = {run_thread<&enter<Call, decltype(arguments)...>>, __ehdr_start,
                                  _end, &dynamic_array};
    void* const parameters[] = {(void*)&call, (void*)&arguments...};
    launch({name, &kernel, parameters, blocks, threads, shared_bytes});
  };
}

}  // namespace emulator

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess };
using cudaError = cudaError_t;
enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaSuccess"; }

template <typename Function>
cudaError_t cudaFuncSetAttribute(Function, cudaFuncAttribute, int) {
  return cudaSuccess;
}

template <typename T>
cudaError_t cudaMalloc(T** address, size_t bytes) {
  const at::Tensor tensor = at::empty({long(bytes)}, at::kByte);
  emulator::allocated[*address = (T*)tensor.data_ptr()] = {"memory from cudaMalloc", tensor};
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* address) {
  return emulator::allocated.erase(address), cudaSuccess;
}

inline cudaError_t cudaMemset(void* to, int value, size_t bytes, cudaStream_t = nullptr) {
  return memset(to, value, bytes), cudaSuccess;
}

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                              cudaStream_t = nullptr) {
  return memmove(to, from, bytes), cudaSuccess;
}

template <typename T>
cudaError_t cudaMemcpyToSymbol(T& symbol, const void* from, size_t bytes, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyDefault, cudaStream_t = nullptr) {
  TORCH_CHECK(offset + bytes <= sizeof symbol, "cudaMemcpyToSymbol: the symbol is too small");
  return cudaMemcpy((char*)&symbol + offset, from, bytes, kind);
}

#define cudaMemsetAsync cudaMemset
#define cudaMemcpyAsync cudaMemcpy
#define cudaMemcpyToSymbolAsync cudaMemcpyToSymbol
#define C10_CUDA_CHECK(...) ((void)(__VA_ARGS__))
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() ((void)0)

namespace c10::cuda {

struct CUDAStream {
  operator cudaStream_t() const { return nullptr; }
  cudaStream_t stream() const { return nullptr; }
  void synchronize() const {}
};

inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }

struct CUDAGuard {
  template <typename... Device>
  CUDAGuard(const Device&...) {}
};
using OptionalCUDAGuard = CUDAGuard;

}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
}

// torch's headers define it only for nvcc.
namespace at {
template <typename T>
struct RestrictPtrTraits {
  using PtrType = T*;
};
}  // namespace at
