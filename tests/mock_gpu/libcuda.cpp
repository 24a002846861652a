// A mock of NVIDIA's driver with two GPUs, compiled against the real cuda.h.
//
// It refuses what that header's comments forbid: work without a context or in the wrong one, dead
// handles, memory of another context, arguments that the cubin does not take, and waiting or
// allocating during a capture. Each refusal is also noted, since a caller may ignore its status.
//
// A stream does nothing until something waits for it, so work that is not ordered gives wrong values.
// Launches then go to multiprocessor.py. Events read a simulated clock, on which each call takes the
// host 5 µs. It says nothing of a real GPU's speed.
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <vector>

#include "cubin.h"

using std::string, std::vector;

extern "C" {
// Tests change these.
struct {
  double launch_ms = 1, block_ms = 0;  // what a launch takes, and each of its blocks
  size_t capacity = 1 << 30;
  int executes = 1;  // or launches are only checked and timed
  int is_idle = 0;   // work is dropped at once, to time the caller
  int fault = 0;     // what every call gives from now on
} mock_settings;
}

namespace {

constexpr int DEVICES = 2, L2_BYTES = 1 << 20, MOST_DYNAMIC_BYTES = 227 << 10;
constexpr double HOST_MS = 0.005;

struct Refusal { CUresult status; string why; };

void require(bool holds, CUresult status, const char* why) {
  if (!holds) throw Refusal{status, why};
}

struct Mark { CUstream stream; size_t count; };  // after so many of its operations
using Action = std::function<void(CUstream)>;
struct Operation { vector<Mark> after; double submitted; Action action; };
struct Allocation { size_t size; CUcontext context; int device; };  // no context in a pool

}  // namespace

// None of these is ever deleted, so that a dead handle can be told from a live one.
struct CUctx_st { int device; bool is_alive; unsigned long long id; CUstream legacy; };
struct CUmod_st { CUcontext context; Cubin cubin; bool is_alive = true; };
struct CUfunc_st { CUmodule module; string name; const KernelInfo* info; unsigned dynamic_bytes = 48 << 10; };
struct CUevent_st { CUcontext context; bool has_timing, is_alive = true; Mark mark{}; double time = -1; };
struct CUgraphNode_st { vector<CUgraphNode> after; Action action; CUevent event = nullptr; };
struct CUgraph_st { vector<CUgraphNode> nodes; bool is_alive = true; };
struct CUgraphExec_st {
  CUgraph graph;
  CUcontext context;
  std::map<CUgraphNode, Action> actions;
  Mark latest{};
  bool is_alive = true;
};
struct CUstream_st {
  CUcontext context;
  bool is_blocking, is_alive = true;
  std::deque<Operation> pending;
  size_t done = 0;
  double clock = 0;
  CUgraph capture = nullptr;
  CUstreamCaptureMode mode{};
  pthread_t capturer{};
  bool is_invalidated = false;
  std::set<CUdeviceptr> captured_memory;

  Mark now() { return {this, done + pending.size()}; }
};

namespace {

// It is never destroyed either, since a daemon thread may be in a call at exit.
struct State {
  std::mutex mutex;
  bool is_initialized = false, is_forked = false;
  vector<CUcontext> contexts;
  CUcontext primary[DEVICES] = {};
  unsigned long long last_id = 0;
  vector<CUstream> streams;
  std::set<CUstream> capturing;
  std::map<CUdeviceptr, Allocation> memory;
  size_t allocated = 0;
  double host_clock = 0;
  std::map<string, long> counts;
  string refusals, launches;
  FILE *requests = nullptr, *answers = nullptr;
}& state = *new State;

thread_local vector<CUcontext> stack;
thread_local std::map<CUcontext, CUstream> per_thread_streams;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <class Body> CUresult serve(const char* name, Body body) {
  if (state.is_forked) return CUDA_ERROR_NOT_INITIALIZED;
  const std::lock_guard lock(state.mutex);
  if (!mock_settings.is_idle) state.counts[name]++;
  try {
    require(state.is_initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    if (!refusal.why.empty()) state.refusals += string(name) + ": " + refusal.why + "\n";
    return refusal.status;
  }
}

#define SERVE(...) { return serve(__func__, [&] { __VA_ARGS__; }); }

// Contexts and streams

CUcontext current() {
  require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  require(stack.back()->is_alive, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context is destroyed");
  require(!mock_settings.fault, CUresult(mock_settings.fault), "");
  return stack.back();
}

CUstream new_stream(CUcontext context, bool is_blocking) {
  return state.streams.emplace_back(new CUstream_st{context, is_blocking});
}

// Like the real one, it gives the handle of a dead context to the next.
CUcontext new_context(int device) {
  require(device >= 0 && device < DEVICES, CUDA_ERROR_INVALID_DEVICE, "there is no such device");
  auto dead = std::find_if(state.contexts.begin(), state.contexts.end(), [](auto x) { return !x->is_alive; });
  CUcontext context = dead == state.contexts.end() ? state.contexts.emplace_back(new CUctx_st) : *dead;
  *context = {device, true, ++state.last_id, new_stream(context, false)};
  return context;
}

CUstream stream_of(CUstream handle) {
  const CUcontext context = current();
  if (!handle || handle == CU_STREAM_LEGACY) return context->legacy;
  if (handle == CU_STREAM_PER_THREAD) {
    CUstream& own = per_thread_streams[context];
    return own && own->is_alive ? own : own = new_stream(context, true);
  }
  require(handle->is_alive, CUDA_ERROR_INVALID_HANDLE, "the stream is destroyed");
  require(handle->context == context, CUDA_ERROR_INVALID_HANDLE, "the stream is of another context");
  return handle;
}

void reach(Mark mark) {
  for (CUstream stream = mark.stream; stream && stream->done < mark.count; stream->done++) {
    const Operation operation = std::move(stream->pending.front());
    stream->pending.pop_front();
    for (Mark earlier : operation.after) reach(earlier);
    stream->clock = std::max(stream->clock, operation.submitted);
    try {
      if (!mock_settings.fault) operation.action(stream);
    } catch (const Refusal& fault) {
      mock_settings.fault = fault.status;
      state.refusals += "a fault: " + fault.why + "\n";
    }
  }
}

void wait_for(Mark mark) {
  reach(mark);
  if (mark.stream) state.host_clock = std::max(state.host_clock, mark.stream->clock);
  require(!mock_settings.fault, CUresult(mock_settings.fault), "");
}

void wait_for_all_of(CUcontext context) {
  for (size_t n = 0; n < state.streams.size(); n++)
    if (state.streams[n]->context == context) wait_for(state.streams[n]->now());
}

void spoil(CUstream captured, CUresult status, const char* why) {
  captured->is_invalidated = true;
  throw Refusal{status, why};
}

// See cuThreadExchangeStreamCaptureMode.
void potentially_unsafe() {
  for (CUstream stream : state.capturing) {
    const bool is_own = pthread_equal(stream->capturer, pthread_self());
    const bool is_barred = is_own ? stream->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                  : stream->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == stream->mode;
    if (is_barred && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
      spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it is not allowed during a capture");
  }
}

void not_captured(CUstream stream) {
  if (stream->capture) spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
}

// The legacy stream takes turns with all the blocking streams of its context.
void submit(CUstream stream, Action action, vector<Mark> after = {}) {
  if (CUgraph graph = stream->capture) {
    require(!stream->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture has failed");
    vector<CUgraphNode> last(graph->nodes.end() - !graph->nodes.empty(), graph->nodes.end());
    graph->nodes.push_back(new CUgraphNode_st{last, action});
    return;
  }
  if (stream->is_blocking) after.push_back(stream->context->legacy->now());
  for (CUstream other : state.streams)
    if (stream == stream->context->legacy && other->context == stream->context && other->is_blocking) {
      if (other->capture) spoil(other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a blocking stream is being captured");
      after.push_back(other->now());
    }
  stream->pending.push_back({after, state.host_clock += HOST_MS, action});
}

void submit_and_wait(CUstream stream, Action action) {
  not_captured(stream);
  potentially_unsafe();
  submit(stream, action);
  wait_for(stream->now());
}

void destroy(CUcontext context) {
  require(context->is_alive, CUDA_ERROR_INVALID_CONTEXT, "the context is destroyed");
  if (!mock_settings.fault) wait_for_all_of(context);
  for (CUstream stream : state.streams)
    if (stream->context == context) stream->is_alive = false, stream->context = nullptr;
  for (auto x = state.memory.begin(); x != state.memory.end();)
    if (x->second.context == context) state.allocated -= x->second.size, x = state.memory.erase(x);
    else ++x;
  context->is_alive = false;
}

// Memory. An address is the host's, and is never given out twice.

// An address just past the end counts, as that of an array with no elements may be.
auto* allocation_at(CUdeviceptr address) {
  auto x = state.memory.upper_bound(address);
  return x != state.memory.begin() && (--x, address <= x->first + x->second.size) ? &*x : nullptr;
}

// How many bytes from there on a context may use, or -1.
long bytes_at(CUdeviceptr address, CUcontext context) {
  const auto* found = allocation_at(address);
  if (!found) return -1;
  const auto& [start, x] = *found;
  return (x.context ? x.context == context : x.device == context->device) ? long(start + x.size - address) : -1;
}

char* checked(CUdeviceptr address, size_t size, CUcontext context) {
  require(bytes_at(address, context) >= long(size), CUDA_ERROR_INVALID_VALUE, "that is not the context's memory");
  return (char*)address;
}

CUdeviceptr allocate(size_t size, CUcontext context, int device) {
  require(size, CUDA_ERROR_INVALID_VALUE, "the size is 0");
  require(state.allocated + size <= mock_settings.capacity, CUDA_ERROR_OUT_OF_MEMORY, "");
  const auto address = (CUdeviceptr)memset(aligned_alloc(256, (size + 256) & -256), 0xFF, size);
  state.memory[address] = {size, context, device};
  state.allocated += size;
  return address;
}

Action copying(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t size) {
  checked(to, size, target), checked(from, size, source);
  return [=](CUstream) { memcpy(checked(to, size, target), checked(from, size, source), size); };
}

// From pageable memory, the bytes are read before the call returns. Such a copy may wait.
Action uploading(CUdeviceptr to, const void* from, size_t size) {
  potentially_unsafe(), checked(to, size, current());
  state.counts["bytes transferred"] += size;
  return [=, bytes = string((const char*)from, size)](CUstream stream) {
    memcpy(checked(to, size, stream->context), bytes.data(), size);
  };
}

Action downloading(void* to, CUdeviceptr from, size_t size) {
  potentially_unsafe(), checked(from, size, current());
  state.counts["bytes transferred"] += size;
  return [=](CUstream stream) { memcpy(to, checked(from, size, stream->context), size); };
}

// Launches

void start_multiprocessor() {
  int requests[2], answers[2];
  require(!pipe2(requests, O_CLOEXEC) && !pipe2(answers, O_CLOEXEC), CUDA_ERROR_UNKNOWN, "there are no pipes");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, requests[0], 0);
  posix_spawn_file_actions_adddup2(&files, answers[1], 1);
  const char* command[] = {MOCK_PYTHON, "-m", "tests.mock_gpu.multiprocessor", nullptr};
  pid_t child;
  require(!posix_spawn(&child, MOCK_PYTHON, &files, nullptr, (char**)command, environ), CUDA_ERROR_UNKNOWN,
          "multiprocessor.py does not start");
  close(requests[0]), close(answers[1]);
  state.requests = fdopen(requests[1], "w"), state.answers = fdopen(answers[0], "r");
}

void send_word(long word) { fwrite(&word, sizeof word, 1, state.requests); }
void send_bytes(const string& bytes) { send_word(bytes.size()), fwrite(bytes.data(), 1, bytes.size(), state.requests); }

string received() {
  long size;
  require(fread(&size, sizeof size, 1, state.answers) == 1, CUDA_ERROR_UNKNOWN, "multiprocessor.py has ended");
  string bytes(size, 0);
  require(long(fread(bytes.data(), 1, size, state.answers)) == size, CUDA_ERROR_UNKNOWN, "its answer is cut off");
  return bytes;
}

// An argument that is an address brings the rest of its allocation. Those may overlap, so only the
// bytes that have changed are taken back.
void execute(CUfunction function, const vector<unsigned>& shape, const vector<long>& words) {
  if (!state.requests) start_multiprocessor();
  send_bytes(function->module->cubin.source), send_bytes(function->name);
  for (unsigned extent : shape) send_word(extent);
  vector<string> before;
  for (long word : words) {
    const long size = bytes_at(word, function->module->context);
    send_word(word), send_word(size >= 0);
    send_bytes(before.emplace_back(size > 0 ? string((char*)word, size) : ""));
  }
  fflush(state.requests);
  if (const string error = received(); !error.empty()) throw Refusal{CUDA_ERROR_ILLEGAL_ADDRESS, error};
  for (size_t n = 0; n < words.size(); n++) {
    const string after = received();
    for (size_t k = 0; k < after.size(); k++)
      if (after[k] != before[n][k]) ((char*)words[n])[k] = after[k];
  }
}

vector<long> arguments_of(const KernelInfo& info, void** pointers, void** extra) {
  require(!(pointers && extra), CUDA_ERROR_INVALID_VALUE, "there are both kernelParams and extra");
  require(pointers || extra || info.parameters.empty(), CUDA_ERROR_INVALID_VALUE, "there are no arguments");
  const char* buffer = nullptr;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2)
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = (char*)extra[1];
    else require(*(size_t*)extra[1] == info.parameter_bytes(), CUDA_ERROR_INVALID_VALUE, "the arguments' size is wrong");
  vector<long> words(info.parameters.size());
  for (const auto& [n, x] : info.parameters) {
    require(x.size == sizeof(long), CUDA_ERROR_INVALID_VALUE, "a parameter is not of 8 bytes");
    memcpy(&words[n], buffer ? buffer + x.offset : pointers[n], x.size);
  }
  return words;
}

Action launching(const CUDA_KERNEL_NODE_PARAMS& x) {
  const CUfunction function = x.func;
  require(function && function->module->is_alive, CUDA_ERROR_INVALID_HANDLE, "the module is unloaded");
  require(function->module->context == current(), CUDA_ERROR_INVALID_HANDLE, "the function is of another context");
  if (mock_settings.is_idle) return nullptr;
  const size_t threads = x.blockDimX * x.blockDimY * x.blockDimZ, blocks = size_t(x.gridDimX) * x.gridDimY * x.gridDimZ;
  require(blocks && x.gridDimX < 1u << 31 && x.gridDimY < 1 << 16 && x.gridDimZ < 1 << 16, CUDA_ERROR_INVALID_VALUE,
          "the grid is out of range");
  require(threads && threads <= function->info->most_threads && x.blockDimZ <= 64, CUDA_ERROR_INVALID_VALUE,
          "the block is out of range");
  require(x.sharedMemBytes <= function->dynamic_bytes, CUDA_ERROR_INVALID_VALUE, "too much shared memory is asked for");
  const vector<unsigned> shape{x.gridDimX, x.gridDimY, x.gridDimZ, x.blockDimX, x.blockDimY, x.blockDimZ, x.sharedMemBytes};
  return [=, words = arguments_of(*function->info, x.kernelParams, x.extra)](CUstream stream) {
    require(function->module->is_alive, CUDA_ERROR_ILLEGAL_INSTRUCTION, "a graph has outlived its module");
    stream->clock += mock_settings.launch_ms + mock_settings.block_ms * blocks;
    state.launches += function->name + "\n";
    if (mock_settings.executes) execute(function, shape, words);
  };
}

// Events and graphs

template <class Handle> Handle live(Handle handle) {
  require(handle && handle->is_alive, CUDA_ERROR_INVALID_HANDLE, "the handle is null or destroyed");
  return handle;
}

Action stamping(CUevent event) {
  return [=](CUstream stream) { event->time = stream->clock; };
}

CUgraphNode add_node(CUgraph graph, const CUgraphNode* after, size_t count, Action action) {
  const auto& nodes = live(graph)->nodes;
  for (size_t n = 0; n < count; n++)
    require(std::count(nodes.begin(), nodes.end(), after[n]), CUDA_ERROR_INVALID_VALUE, "a dependency is not in the graph");
  return graph->nodes.emplace_back(new CUgraphNode_st{{after, after + count}, action});
}

// Nodes that do not depend on each other run backwards.
void run_node(CUgraphNode node, std::map<CUgraphNode, Action>& waiting, CUstream stream) {
  const auto entry = waiting.extract(node);
  if (entry.empty()) return;
  for (CUgraphNode earlier : node->after) run_node(earlier, waiting, stream);
  entry.mapped()(stream);
}

int attribute_of(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return L2_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    default: throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "the mock lacks attribute " + std::to_string(attribute)};
  }
}

const char* taken(string& log) {
  const std::lock_guard lock(state.mutex);
  static string text;
  text = log, log.clear();
  return text.c_str();
}

}  // namespace

extern "C" {

// For tests: the log of refusals and that of launches since they were last taken, and so on.
const char* mock_refusals() { return taken(state.refusals); }
const char* mock_launches() { return taken(state.launches); }
long mock_count(const char* name) { const std::lock_guard lock(state.mutex); return state.counts[name]; }
long mock_allocated() { return state.allocated; }
long mock_pending(CUstream stream) { return stream->pending.size(); }
CUresult mock_lacks(const char* name) {
  return serve(name, [] { require(false, CUDA_ERROR_NOT_SUPPORTED, "the mock lacks it"); });
}
// Host memory becomes a GPU's, as that of a pool is. The caller keeps it for good.
CUresult mock_adopt(CUdeviceptr address, size_t size, int device) SERVE(state.memory[address] = {size, nullptr, device})

CUresult cuInit(unsigned) {
  if (!state.is_initialized) pthread_atfork(nullptr, nullptr, [] { state.is_forked = true; });
  state.is_initialized = true;
  return state.is_forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : "the mock has refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) SERVE(*count = DEVICES)
CUresult cuDeviceGet(CUdevice* device, int n) SERVE(require(n < DEVICES, CUDA_ERROR_INVALID_DEVICE, ""), *device = n)
CUresult cuDeviceGetName(char* name, int size, CUdevice) SERVE(snprintf(name, size, "Mock"))
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice n) SERVE(snprintf(id, size, "mock:%02d:00.0", n))
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) SERVE(*value = attribute_of(which))
CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) SERVE(*major = 9, *minor = 0)

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice n)
    SERVE(*context = state.primary[n] = state.primary[n] ? state.primary[n] : new_context(n))
CUresult cuDevicePrimaryCtxGetState(CUdevice n, unsigned* flags, int* active) SERVE(*flags = 0, *active = !!state.primary[n])
CUresult cuDevicePrimaryCtxRelease(CUdevice n) SERVE(require(state.primary[n], CUDA_ERROR_INVALID_CONTEXT, "it is not retained"))
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice n) SERVE(stack.push_back(*context = new_context(n)))
// That of CUDA 12, for which conda-forge builds pycuda.
CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice n) { return cuCtxCreate(context, nullptr, flags, n); }
// pycuda lets go of a primary context in this way too, and the tests never let go of theirs.
CUresult cuCtxDetach(CUcontext context) SERVE(
  require(!stack.empty() && stack.back() == context, CUDA_ERROR_INVALID_CONTEXT, "the context is not current");
  if (context != state.primary[context->device]) destroy(context);
  stack.pop_back())
CUresult cuCtxPushCurrent(CUcontext context) SERVE(
  require(context && context->is_alive, CUDA_ERROR_INVALID_CONTEXT, "the context is null or destroyed");
  stack.push_back(context))
CUresult cuCtxPopCurrent(CUcontext* context) SERVE(
  require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  *context = stack.back(), stack.pop_back())
CUresult cuCtxGetCurrent(CUcontext* context) SERVE(*context = stack.empty() ? nullptr : stack.back())
CUresult cuCtxGetDevice(CUdevice* device) SERVE(*device = current()->device)
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) SERVE(
  require(context->is_alive, CUDA_ERROR_CONTEXT_IS_DESTROYED, ""), *id = context->id)
CUresult cuCtxSynchronize() SERVE(
  for (CUstream stream : state.capturing) not_captured(stream);
  wait_for_all_of(current()))

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) SERVE(
  potentially_unsafe(), *address = allocate(size, current(), current()->device))
CUresult cuMemFree(CUdeviceptr address) SERVE(
  potentially_unsafe(), wait_for_all_of(current());
  const auto x = state.memory.find(address);
  require(x != state.memory.end() && x->second.context == current(), CUDA_ERROR_INVALID_VALUE, "that is not the context's to free");
  state.allocated -= x->second.size, state.memory.erase(x))
// In a graph, memory is fresh at each replay, and is there only between these two nodes.
CUresult cuMemAllocAsync(CUdeviceptr* result, size_t size, CUstream handle) SERVE(
  const CUstream stream = stream_of(handle);
  require(stream->capture, CUDA_ERROR_NOT_SUPPORTED, "the mock has it only for graphs");
  const CUdeviceptr address = *result = allocate(size, nullptr, current()->device);
  state.allocated -= size, stream->captured_memory.insert(address);
  submit(stream, [=, x = state.memory[address]](CUstream) { memset((void*)address, 0xFF, size), state.memory[address] = x; }))
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) SERVE(
  require(stream_of(handle)->captured_memory.erase(address), CUDA_ERROR_INVALID_VALUE, "that is not the graph's to free");
  submit(stream_of(handle), [=](CUstream) { state.memory.erase(address); }))
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) SERVE(
  const auto* found = allocation_at(address);
  require(found, CUDA_ERROR_INVALID_VALUE, "");
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext*)value = found->second.context;
  else if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int*)value = found->second.device;
  else require(false, CUDA_ERROR_NOT_SUPPORTED, "the mock lacks that attribute"))

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) SERVE(
  submit(stream_of(nullptr), uploading(to, from, size)))
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) SERVE(submit_and_wait(stream_of(nullptr), downloading(to, from, size)))
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) { return cuMemcpyDtoDAsync(to, from, size, nullptr); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) SERVE(
  not_captured(stream_of(stream)), submit(stream_of(stream), uploading(to, from, size)))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) SERVE(
  not_captured(stream_of(stream)), submit(stream_of(stream), downloading(to, from, size)))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) SERVE(
  submit(stream_of(stream), copying(to, current(), from, current(), size)))
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t size, CUstream stream) SERVE(
  not_captured(stream_of(stream)), submit(stream_of(stream), copying(to, target, from, source, size)))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) SERVE(
  checked(to, size, current());
  submit(stream_of(stream), [=](CUstream own) { memset(checked(to, size, own->context), byte, size); }))

CUresult cuStreamCreate(CUstream* stream, unsigned flags) SERVE(*stream = new_stream(current(), !(flags & CU_STREAM_NON_BLOCKING)))
CUresult cuStreamDestroy(CUstream stream) SERVE(stream_of(stream)->is_alive = false)
CUresult cuStreamSynchronize(CUstream stream) SERVE(submit_and_wait(stream_of(stream), [](CUstream) {}))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) SERVE(
  not_captured(stream_of(stream)), submit(stream_of(stream), [](CUstream) {}, {live(event)->mark}))
CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) SERVE(
  const CUstream stream = stream_of(handle);
  require(stream != current()->legacy && !stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it cannot be captured");
  stream->capture = new CUgraph_st, stream->mode = mode, stream->capturer = pthread_self(), stream->is_invalidated = false;
  state.capturing.insert(stream))
CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) SERVE(
  const CUstream stream = stream_of(handle);
  require(state.capturing.erase(stream), CUDA_ERROR_ILLEGAL_STATE, "it is not being captured");
  *graph = stream->capture, stream->capture = nullptr;
  require(!stream->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture has failed");
  require(stream->captured_memory.empty(), CUDA_ERROR_INVALID_VALUE, "the graph keeps memory, so it could be replayed only once"))
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) SERVE(
  *status = stream_of(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) SERVE(std::swap(*mode, capture_mode))

CUresult cuEventCreate(CUevent* event, unsigned flags) SERVE(*event = new CUevent_st{current(), !(flags & CU_EVENT_DISABLE_TIMING)})
CUresult cuEventDestroy(CUevent event) SERVE(live(event)->is_alive = false)
CUresult cuEventRecord(CUevent event, CUstream handle) SERVE(
  const CUstream stream = stream_of(handle);
  require(live(event)->context == stream->context, CUDA_ERROR_INVALID_HANDLE, "the event is of another context");
  not_captured(stream), submit(stream, stamping(event));
  event->mark = stream->now())
CUresult cuEventSynchronize(CUevent event) SERVE(potentially_unsafe(), wait_for(live(event)->mark))
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) SERVE(
  for (CUevent x : {start, end}) {
    require(live(x)->has_timing && x->mark.stream, CUDA_ERROR_INVALID_HANDLE, "an event has no time");
    require(x->mark.stream->done >= x->mark.count, CUDA_ERROR_NOT_READY, "an event has not happened yet");
  }
  *ms = end->time - start->time)

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) SERVE(
  require(Cubin::is_one((const char*)image), CUDA_ERROR_INVALID_IMAGE, "that is not a cubin");
  potentially_unsafe(), *module = new CUmod_st{current(), Cubin((const char*)image)})
CUresult cuModuleUnload(CUmodule module) SERVE(
  require(live(module)->context == current(), CUDA_ERROR_INVALID_HANDLE, "the module is of another context");
  potentially_unsafe(), wait_for_all_of(current()), module->is_alive = false)
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) SERVE(
  require(live(module)->context == current(), CUDA_ERROR_INVALID_HANDLE, "the module is of another context");
  require(module->cubin.kernels.count(name), CUDA_ERROR_NOT_FOUND, "there is no such kernel");
  *function = new CUfunc_st{module, name, &module->cubin.kernels[name]})
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) SERVE(
  require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED, "the mock lacks that attribute");
  require(value <= MOST_DYNAMIC_BYTES, CUDA_ERROR_INVALID_VALUE, "that is more than a block can have");
  function->dynamic_bytes = value)
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream handle, void** pointers, void** extra) SERVE(
  const CUstream stream = stream_of(handle);
  if (Action action = launching({function, gx, gy, gz, bx, by, bz, shared, pointers, extra})) submit(stream, action))

CUresult cuGraphCreate(CUgraph* graph, unsigned) SERVE(*graph = new CUgraph_st)
CUresult cuGraphDestroy(CUgraph graph) SERVE(live(graph)->is_alive = false)
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* details) SERVE(*node = add_node(graph, after, count, launching(*details)))
CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count, CUevent event) SERVE(
  *node = add_node(graph, after, count, stamping(live(event))), (*node)->event = event)
CUresult cuGraphInstantiateWithFlags(CUgraphExec* result, CUgraph graph, unsigned long long) SERVE(
  potentially_unsafe(), *result = new CUgraphExec_st{live(graph), current()};
  for (CUgraphNode node : graph->nodes) (*result)->actions[node] = node->action)
CUresult cuGraphExecDestroy(CUgraphExec executable) SERVE(live(executable)->is_alive = false)
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* details) SERVE(
  require(live(executable)->actions.count(node) && executable->graph->is_alive, CUDA_ERROR_INVALID_VALUE, "the node is not the graph's");
  executable->actions[node] = launching(*details))
CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) SERVE(live(executable), not_captured(stream_of(stream)))
CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) SERVE(
  const CUstream stream = stream_of(handle);
  require(live(executable)->context == stream->context, CUDA_ERROR_INVALID_VALUE, "the graph is of another context");
  not_captured(stream);
  if (mock_settings.is_idle) return;
  const auto run = [nodes = executable->graph->nodes, actions = executable->actions](CUstream own) {
    auto waiting = actions;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) run_node(*node, waiting, own);
  };
  submit(stream, run, {executable->latest});
  executable->latest = stream->now();
  for (CUgraphNode node : executable->graph->nodes)
    if (node->event) live(node->event)->mark = stream->now())

}  // extern "C"
