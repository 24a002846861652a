// The emulator's memories, and the accesses that a kernel makes to them. A part of emulator.cpp.
#pragma once

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024;

[[noreturn]] void stop(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  fprintf(stderr, ", in block (%u, %u, %u)\n", blockIdx.x, blockIdx.y, blockIdx.z);
  _exit(1);
}

// Pages cost nothing until they are touched, and no sanitizer watches them.
void* zero_pages(size_t size) {
  void* pages = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) stop("there is no memory for %zu bytes", size);
  return pages;
}

struct Buffer {
  char* bytes;
  size_t size;
  void* shadow;  // what the counters or the search for races know of it, in this launch

  bool holds(const void* address) const { return size_t((const char*)address - bytes) < size; }
};

// Those of the launch that is running.
Buffer *global_buffers, static_shared_buffer, dynamic_shared_buffer;
int global_buffer_count;

enum Kind : unsigned char { LOAD = 1, STORE = 2, ATOMIC = 4 };

struct Access {
  const void* site;  // in the kernel's machine code
  Buffer* buffer;
  size_t offset;
  unsigned char size;
  Kind kind;

  bool is_shared() const {
    return buffer == &static_shared_buffer || buffer == &dynamic_shared_buffer;
  }
};

// Null for a thread's own variables.
Buffer* buffer_at(const void* address) {
  if (static_shared_buffer.holds(address)) return &static_shared_buffer;
  if (dynamic_shared_buffer.holds(address)) return &dynamic_shared_buffer;
  for (Buffer* buffer = global_buffers; buffer < global_buffers + global_buffer_count; buffer++)
    if (buffer->holds(address)) return buffer;
  return nullptr;
}

// Neither shadow has more than four bytes for each of the buffer's, but for a last sector.
size_t shadow_size(const Buffer& buffer) { return 4 * buffer.size + 8; }

template <class T> T* shadow_of(Buffer* buffer) {
  if (!buffer->shadow) buffer->shadow = zero_pages(shadow_size(*buffer));
  return (T*)buffer->shadow;
}

void drop_shadows() {
  for (Buffer* buffer = global_buffers; buffer < global_buffers + global_buffer_count; buffer++)
    if (buffer->shadow) munmap(buffer->shadow, shadow_size(*buffer) + 1), buffer->shadow = nullptr;
}

// The block that is running, as the number of blocks of this launch that have begun.
unsigned block_number;

}  // namespace
