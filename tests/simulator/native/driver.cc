// The vendor's library. It is NVIDIA's, or with -DHIP it is AMD's, whose calls are nearly the same.

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <mutex>
#include <set>
#include <sstream>

#include "streams.h"

#ifdef HIP
#define NAMED(cuda, hip) hip
#else
#define NAMED(cuda, hip) cuda
#endif
#define API(cuda, hip) extern "C" int NAMED(cuda, hip)
// A call records itself, and fails as the vendor's would before `cuInit` or in a forked child.
#define ENTER(stream)                                \
  if (process != getpid()) return kNotInitialized;   \
  record(__func__, stream)
#define ENTER_IN_CONTEXT(stream) \
  ENTER(stream);                 \
  if (NAMED(!contexts[depth], false)) return kInvalidContext

namespace {

constexpr int kDevices = 2;

struct Event {
  Stream* stream = &stream_of(nullptr);
  u64 count = 0;
};

pid_t process;
thread_local u64 contexts[64], depth;  // a context is its device's number, plus one
std::mutex& lock = *new std::mutex;
std::ostringstream* trace;

void record(const char* name, void* stream) {
  std::lock_guard guard(lock);
  if (trace) *trace << name << ' ' << u64(stream) << '\n';
}

int current_device() { return contexts[depth] ? contexts[depth] - 1 : 0; }

std::string setting(const char* name, const char* otherwise) { return getenv(name) ?: otherwise; }
std::string architecture() { return setting(NAMED("SIMULATED_CUDA", "SIMULATED_HIP"), NAMED("sm_80", "gfx942")); }
int warp_size() { return architecture().starts_with("gfx9") ? 64 : 32; }

int shared_limit() {
  std::map<std::string, int> kibibytes{{"sm_70", 96}, {"sm_80", 163}, {"sm_86", 99}, {"sm_89", 99}, {"sm_90", 227}};
  return (kibibytes.count(architecture()) ? kibibytes[architecture()] : 64) << 10;
}

// Fresh memory is all NaNs, so that nothing can rely on it.
int allocate_into(void** place, u64 bytes) {
  if (!bytes) return kInvalidValue;
  return (*place = allocate(bytes, 0xff)) ? kSuccess : kOutOfMemory;
}

int release_when_idle(void* start) {
  Status status = wait_for_every_stream();
  return !start || release(start) ? status : kInvalidValue;
}

template <typename Element>
int fill(void* start, Element value, u64 count, void* stream) {
  return stream_of(stream).enqueue([=] { std::fill_n(static_cast<Element*>(start), count, value); });
}

const char* error_name(int status) {
  static auto& names = *new std::set<std::string>;
  std::map<int, std::string> known{
      {kInvalidValue, NAMED("CUDA_ERROR_INVALID_VALUE", "hipErrorInvalidValue")},
      {kOutOfMemory, NAMED("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory")},
      {kNotInitialized, NAMED("CUDA_ERROR_NOT_INITIALIZED", "hipErrorNotInitialized")},
      {kInvalidContext, NAMED("CUDA_ERROR_INVALID_CONTEXT", "hipErrorInvalidContext")},
      {kInvalidPtx, NAMED("CUDA_ERROR_INVALID_PTX", "hipErrorInvalidKernelFile")},
      {kIllegalAddress, NAMED("CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress")},
      {kMisalignedAddress, NAMED("CUDA_ERROR_MISALIGNED_ADDRESS", "hipErrorIllegalAddress")},
      {kLaunchFailed, NAMED("CUDA_ERROR_LAUNCH_FAILED", "hipErrorLaunchFailure")},
  };
  std::string name = known.count(status) ? known[status] : "error " + std::to_string(status);
  if (std::string why = explanation(Status(status)); !why.empty()) name += ": " + why;
  std::lock_guard guard(lock);
  return names.insert(name).first->c_str();
}

// AMD's machine code is not simulated. amd.py has left a stand-in for it, under its checksum.
std::string text_of(const char* image) {
  if (NAMED(true, false)) return image;
  u64 sections = *reinterpret_cast<const u64*>(image + 40), checksum = 0;
  for (u64 at = 0; at < sections; at += 8) checksum = checksum * 1099511628211 + *reinterpret_cast<const u64*>(image + at);
  std::ifstream file(setting("SIMULATED_HIP_CODE", ".") + "/" + std::to_string(checksum) + ".ptx");
  if (!file) throw Fault{kInvalidPtx, "this code was compiled without the simulator's hook"};
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

// The simulator's own functions

extern "C" void simulator_hold(int is_held) { hold_device(is_held); }
extern "C" void simulator_recover() { clear_sticky_status(); }
extern "C" void simulator_take_counts(Counts* counts) { *counts = take_counts(); }
extern "C" void simulator_lend(void* start, u64 bytes) { lend(start, bytes); }
extern "C" void simulator_take_back(void* start) { take_back(start); }

// Gives the calls since the last time, and records those that follow if asked to.
extern "C" const char* simulator_trace(int goes_on) {
  static std::string& text = *new std::string;
  std::lock_guard guard(lock);
  text = trace ? trace->str() : "";
  delete trace;
  trace = goes_on ? new std::ostringstream : nullptr;
  return text.c_str();
}

// Devices and contexts

API(cuInit, hipInit)(int) {
  if (!process) process = getpid();
  return process == getpid() ? kSuccess : kNotInitialized;
}
API(cuDriverGetVersion, hipDriverGetVersion)(int* version) { return *version = NAMED(12040, 60241133), kSuccess; }
API(cuDeviceGetCount, hipGetDeviceCount)(int* count) { ENTER(0); return *count = kDevices, kSuccess; }
API(cuDeviceGet, hipDeviceGet)(int* device, int number) { ENTER(0); return (*device = number) < kDevices ? kSuccess : kInvalidDevice; }
API(cuDeviceGetName, hipDeviceGetName)(char* name, int size, int) { return snprintf(name, size, "Simulated %s", architecture().c_str()), kSuccess; }
API(cuDeviceGetUuid, hipDeviceGetUuid)(char* uuid, int device) { return memset(uuid, 'a' + device, 16), kSuccess; }
API(cuDevicePrimaryCtxRetain, hipDevicePrimaryCtxRetain)(u64* context, int device) { ENTER(0); return *context = device + 1, kSuccess; }
API(cuDevicePrimaryCtxRelease, hipDevicePrimaryCtxRelease)(int) { return kSuccess; }
API(cuCtxSetCurrent, hipCtxSetCurrent)(u64 context) { ENTER(0); return contexts[depth] = context, kSuccess; }
API(cuCtxGetCurrent, hipCtxGetCurrent)(u64* context) { return *context = contexts[depth], kSuccess; }
API(cuCtxPushCurrent_v2, hipCtxPushCurrent)(u64 context) { ENTER(0); return contexts[++depth] = context, kSuccess; }
API(cuCtxPopCurrent_v2, hipCtxPopCurrent)(u64* context) {
  ENTER(0);
  if (!depth) return kInvalidContext;
  if (context) *context = contexts[depth];
  return depth--, kSuccess;
}
API(cuCtxSynchronize, hipDeviceSynchronize)() { ENTER_IN_CONTEXT(0); return wait_for_every_stream(); }

// Streams and events

API(cuStreamCreate, hipStreamCreateWithFlags)(Stream** stream, int) { ENTER_IN_CONTEXT(0); return *stream = new Stream(current_device()), kSuccess; }
API(cuStreamDestroy, hipStreamDestroy)(void*) { return kSuccess; }
API(cuStreamSynchronize, hipStreamSynchronize)(void* stream) { ENTER(stream); return stream_of(stream).wait_for(stream_of(stream).submitted()); }
API(cuStreamQuery, hipStreamQuery)(void* stream) { ENTER(stream); return stream_of(stream).query(stream_of(stream).submitted()); }
API(cuEventCreate, hipEventCreateWithFlags)(Event** event, int) { ENTER_IN_CONTEXT(0); return *event = new Event, kSuccess; }
API(cuEventDestroy, hipEventDestroy)(Event* event) { return delete event, kSuccess; }
API(cuEventRecord, hipEventRecord)(Event* event, void* stream) { ENTER(stream); return *event = {&stream_of(stream), stream_of(stream).submitted()}, sticky_status(); }
API(cuEventQuery, hipEventQuery)(Event* event) { ENTER(0); return event->stream->query(event->count); }
API(cuEventSynchronize, hipEventSynchronize)(Event* event) { ENTER(0); return event->stream->wait_for(event->count); }
API(cuStreamWaitEvent, hipStreamWaitEvent)(void* stream, Event* event, int) { ENTER(stream); return stream_of(stream).enqueue([x = *event] { x.stream->wait_for(x.count); }); }
API(cuLaunchHostFunc, hipLaunchHostFunc)(void* stream, void (*function)(void*), void* argument) { ENTER(stream); return stream_of(stream).enqueue([=] { function(argument); }); }

// Memory

API(cuMemGetInfo_v2, hipMemGetInfo)(u64* unused, u64* total) { ENTER_IN_CONTEXT(0); return *unused = free_bytes(), *total = kDeviceBytes, kSuccess; }
API(cuMemAlloc, hipMalloc)(void** place, u64 bytes) { ENTER_IN_CONTEXT(0); return allocate_into(place, bytes); }
API(cuMemAllocManaged, hipMallocManaged)(void** place, u64 bytes, int) { ENTER_IN_CONTEXT(0); return allocate_into(place, bytes); }
API(cuMemHostAlloc, hipHostMalloc)(void** place, u64 bytes, int flags) {
  ENTER_IN_CONTEXT(0);
  if (flags & 4) record("write_combined", nullptr);
  return allocate_into(place, bytes);
}
API(cuMemFree, hipFree)(void* start) { ENTER(0); return release_when_idle(start); }
API(cuMemFreeHost, hipHostFree)(void* start) { ENTER_IN_CONTEXT(0); return release_when_idle(start); }
API(cuMemHostRegister, hipHostRegister)(void* start, u64 bytes, int) { ENTER_IN_CONTEXT(0); return lend(start, bytes), kSuccess; }
API(cuMemHostUnregister, hipHostUnregister)(void* start) { ENTER(0); return take_back(start) ? kSuccess : kInvalidValue; }
API(cuMemHostGetDevicePointer, hipHostGetDevicePointer)(void** place, void* start, int) { return *place = start, kSuccess; }
API(cuMemPrefetchAsync, hipMemPrefetchAsync)() { return kSuccess; }
API(cuMemPoolCreate, hipMemPoolCreate)(void** pool) { return *pool = pool, kSuccess; }
API(cuMemPoolSetAttribute, hipMemPoolSetAttribute)() { return kSuccess; }
API(cuMemPoolTrimTo, hipMemPoolTrimTo)() { return kSuccess; }
API(cuMemPoolDestroy, hipMemPoolDestroy)() { return kSuccess; }
API(cuMemsetD8Async, hipMemsetD8Async)(void* start, u8 value, u64 count, void* stream) { ENTER(stream); return fill(start, value, count, stream); }
API(cuMemsetD16Async, hipMemsetD16Async)(void* start, uint16_t value, u64 count, void* stream) { ENTER(stream); return fill(start, value, count, stream); }
API(cuMemsetD32Async, hipMemsetD32Async)(void* start, u32 value, u64 count, void* stream) { ENTER(stream); return fill(start, value, count, stream); }
API(cuMemcpyHtoDAsync, hipMemcpyHtoDAsync)(u8* to, u8* from, u64 bytes, void* stream) {
  ENTER(stream);
  return stream_of(stream).enqueue([=, staged = std::vector(from, from + bytes)] { memcpy(to, staged.data(), bytes); });
}
#ifdef HIP
extern "C" int hipMemcpyAsync(void* to, void* from, u64 bytes, int, void* stream) {
#else
extern "C" int cuMemcpyAsync(void* to, void* from, u64 bytes, void* stream) {
#endif
  ENTER(stream);
  return stream_of(stream).enqueue([=] { memmove(to, from, bytes); });
}

// Kernels

API(cuModuleLoadDataEx, hipModuleLoadDataEx)(Module** module, const char* image) {
  ENTER_IN_CONTEXT(0);
  try {
    *module = new Module(parse(text_of(image)));
  } catch (Fault& fault) {
    return explain(fault), fault.status;
  }
  for (auto& kernel : (*module)->kernels) {
    kernel->warp_size = warp_size();
    kernel->shared_limit = NAMED(kernel->shared_limit, shared_limit());
  }
  return kSuccess;
}
API(cuModuleUnload, hipModuleUnload)(Module*) { return kSuccess; }
API(cuModuleGetFunction, hipModuleGetFunction)(Kernel** function, Module* module, const char* name) {
  ENTER(0);
  for (auto& kernel : module->kernels) {
    if (kernel->name == name) return *function = kernel.get(), kSuccess;
  }
  return kNotFound;
}
API(cuFuncSetAttribute, hipFuncSetAttribute)(Kernel* kernel, int attribute, int value) {
  ENTER(0);
  if (attribute != 8) return kNotSupported;  // it is the limit on dynamic shared memory
  if (kernel->static_shared_bytes + value > shared_limit()) return kInvalidValue;
  return kernel->shared_limit = value, kSuccess;
}
API(cuLaunchKernel, hipModuleLaunchKernel)(Kernel* kernel, u32 x, u32 y, u32 z, u32 across, u32 down, u32 deep,
                                           u32 shared_bytes, void* handle, u8** arguments, void**) {
  ENTER_IN_CONTEXT(handle);
  Stream& stream = stream_of(handle);
  int threads = across * down * deep;
  bool is_grid = x && y && z && x < 1u << 31 && y < 1 << 16 && z < 1 << 16;
  bool is_block = threads && threads <= kernel->max_threads && threads == (kernel->required_threads ?: threads);
  if (!is_grid || !is_block || shared_bytes > u32(kernel->shared_limit)) return kInvalidValue;
  if (stream.device >= 0 && stream.device != current_device()) return kInvalidHandle;
  Launch launch{kernel, {x, y, z}, {across, down, deep}, shared_bytes, {}};
  for (auto [offset, bytes] : kernel->parameters) {
    launch.parameters.resize(offset + bytes);
    memcpy(&launch.parameters[offset], *arguments++, bytes);
  }
  return stream.enqueue([=] { execute(launch); });
}

// What only one vendor has

#ifdef HIP
extern "C" {
const char* hipGetErrorName(int status) { return error_name(status); }
const char* hipGetErrorString(int status) { return error_name(status); }
int hipGetLastError() { return kSuccess; }
int hipRuntimeGetVersion(int* version) { return hipDriverGetVersion(version); }
int hipGetDevice(int* device) { return *device = current_device(), kSuccess; }
int hipSetDevice(int device) { return hipCtxSetCurrent(device + 1); }
int hipDeviceCanAccessPeer(int* can) { return *can = 0, kSuccess; }
int hipEventCreate(Event** event) { return hipEventCreateWithFlags(event, 0); }
int hipFuncGetAttribute(int* value, int attribute, Kernel* kernel) { return *value = attribute ? 0 : kernel->max_threads, kSuccess; }

int hipDeviceGetAttribute(int* value, int attribute, int) {
  enum { kConcurrentManagedAccess = 9, kWarpSize = 87, kMemoryPools = 88 };
  bool is_flag = attribute == kConcurrentManagedAccess || attribute == kMemoryPools;
  return *value = is_flag ? 1 : attribute == kWarpSize ? warp_size() : shared_limit(), kSuccess;
}

// The first version of hipDeviceProp_t, as far as its architecture's name.
struct Properties {
  char name[256];
  u64 global_bytes, shared_bytes;
  int registers, warp_size, max_threads, max_block[3], others[25];
  char architecture[256];
};

int hipGetDeviceProperties(Properties* properties, int) {
  *properties = {"Simulated", kDeviceBytes, u64(shared_limit()), 65536, warp_size(), 1024, {1024, 1024, 1024}, {}, ""};
  return strcpy(properties->architecture, (architecture() + ":sramecc+:xnack-").c_str()), kSuccess;
}
}
#else
extern "C" {
int cuGetErrorName(int status, const char** name) { return *name = error_name(status), kSuccess; }
int cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  ENTER(0);
  int version = std::stoi(architecture().substr(3));
  std::map<int, int> values{
      {1, 1024}, {2, 1024}, {3, 1024}, {4, 64},     // the threads of a block, in all and by axis
      {5, 0x7fffffff}, {6, 65535}, {7, 65535},      // the blocks of a grid
      {8, 48 << 10}, {97, shared_limit()},          // shared memory, by default and on request
      {10, 32}, {13, 1410000}, {16, 108},           // the warp's size, the clock and the multiprocessors
      {22, 131072}, {38, 40 << 20},                 // a texture's width, and the second-level cache
      {75, version / 10}, {76, version % 10},       // the compute capability
      {19, 1}, {41, 1}, {83, 1}, {89, 1}, {115, 1}  // mapped, unified, managed and pooled memory
  };
  return *value = values[attribute], kSuccess;
}

int cuGetProcAddress(const char* name, void** function) {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(cuGetProcAddress), &own);
  void* library = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, (name + std::string("_v2")).c_str()) ?: dlsym(library, name);
  if (!*function) *function = reinterpret_cast<void*>(+[] { return kNotSupported; });
  return kSuccess;
}
}
#endif
