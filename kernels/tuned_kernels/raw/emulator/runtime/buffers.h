// The memory that a kernel may touch. A copy lies far from all others, so that an access which
// misses one lands in no other, and the nearest buffer is the one that was meant.
#pragma once

#include <string.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>

#include "fibers.h"

namespace emulator {

// Any 32-bit index into 16-byte elements stays within this.
constexpr unsigned long FAR = 1ul << 36;
// A static array needs less, as its declared size is checked too.
constexpr unsigned long NEAR = 1ul << 20;
constexpr unsigned long MOST_STATIC_BYTES = 48 << 10;

struct Buffer {
  std::string name;
  char* begin;
  unsigned long bytes, margin;

  bool holds(const char* address, unsigned long size) const {
    const unsigned long offset = address - begin;
    return offset < bytes && size <= bytes - offset;
  }

  unsigned long distance(const char* address) const {
    const auto at = (unsigned long)address, first = (unsigned long)begin;
    return at < first ? first - at : at - std::min(at, first + bytes);
  }
};

struct LastWrite {
  Access access;
  unsigned long block;
};

// The latest read of an element that another thread could be writing.
struct StaleRead {
  const Thread* reader;
  unsigned long reader_block;
  const char* address;
  LastWrite write;
};

// The addresses from the first that was touched to the last.
struct Touched {
  unsigned long begin = ~0ul, end = 0;

  void add(unsigned long offset, unsigned long bytes) {
    begin = std::min(begin, offset);
    end = std::max(end, offset + bytes);
  }
};

// A kernel works on a copy of a tensor if it can, so a launch that fails changes nothing.
struct GlobalBuffer : Buffer {
  char *original, *mapping;
  unsigned long item_bytes;
  Touched read, written;
  LastWrite* writes;  // One for each element, once any is written.
  StaleRead stale_read;

  unsigned long mapping_bytes() const { return bytes + 2 * FAR + 4096; }
  unsigned long writes_bytes() const { return (bytes / item_bytes + 1) * sizeof(LastWrite); }

  void forget_writes() {
    if (writes) munmap(writes, writes_bytes());
    writes = nullptr, stale_read = {};
  }
};

struct SharedBuffer : Buffer {
  Padding padding;
};

std::vector<GlobalBuffer> global_buffers;
GlobalBuffer variables;  // The kernel's library, with its constants and `__device__` variables.
std::map<char*, std::string> variables_before;  // Each page of it that the launch has written.
std::deque<SharedBuffer> static_buffers;        // Of every kernel that this process has run.
SharedBuffer dynamic_buffer;
std::vector<SharedBuffer*> used_buffers;  // The shared ones that this launch has touched.

// `phase` is the tensor's offset from the start of its storage, which a GPU aligns to 512 bytes.
char* add_global(const char* name, char* original, unsigned long bytes, unsigned long item_bytes,
                 bool is_copied, unsigned long phase) {
  GlobalBuffer buffer = {{name, original, bytes, FAR}, original, nullptr, item_bytes};
  if (is_copied) {
    if (!(buffer.mapping = reserve(buffer.mapping_bytes(), PROT_NONE))) return nullptr;
    mprotect(buffer.mapping + FAR, bytes + 512, PROT_READ | PROT_WRITE);
    buffer.begin = buffer.mapping + FAR + phase % 512;
    memcpy(buffer.begin, original, bytes);
  }
  return global_buffers.emplace_back(buffer).begin;
}

void release_globals(bool keep_writes) {
  for (GlobalBuffer& each : global_buffers) {
    const auto [begin, end] = each.written;
    if (each.mapping && keep_writes && begin < end) {
      memcpy(each.original + begin, each.begin + begin, end - begin);
    }
    if (each.mapping) munmap(each.mapping, each.mapping_bytes());
    each.forget_writes();
  }
  global_buffers.clear();
  variables.forget_writes();
  variables_before.clear();
}

void save_variables(char* address, unsigned long bytes) {
  constexpr unsigned long PAGE = 4096;
  for (char* page = (char*)((unsigned long)address & -PAGE); page < address + bytes; page += PAGE) {
    variables_before.try_emplace(page, page, PAGE);
  }
}

char* reserve_shared(unsigned long bytes, unsigned long margin) {
  char* mapping = reserve(bytes + 2 * margin, PROT_NONE);
  if (mapping) mprotect(mapping + margin, bytes, PROT_READ | PROT_WRITE);
  return mapping ? mapping + margin : nullptr;
}

char* dynamic_memory() {
  static char* const memory = reserve_shared(NEAR, FAR);
  return memory;
}

// The buffer that an address is in or near, if there is one.
const Buffer* nearest_buffer(const char* address) {
  const Buffer* nearest = nullptr;
  const auto consider = [&](const Buffer& each) {
    const unsigned long distance = each.distance(address);
    if (distance < (nearest ? nearest->distance(address) : each.margin)) nearest = &each;
  };
  for (const Buffer& each : static_buffers) consider(each);
  if (!nearest) consider(dynamic_buffer);
  for (const Buffer& each : global_buffers) consider(each);
  return nearest;
}

std::string shared_name(const char* name) { return std::string("the shared array ") + name; }

// The kernel names its dynamic array only as it runs.
const char* name_of(const Buffer& buffer) {
  if (&buffer == &dynamic_buffer) {
    dynamic_buffer.name = "the dynamic shared array ";
    dynamic_buffer.name += launch.kernel->dynamic_shared->name;
  }
  return buffer.name.c_str();
}

// An unsigned index that went below zero lands 2^32 elements away, and so beyond NEAR.
const Buffer* underrun_buffer(const char* address) {
  for (unsigned long item_bytes = 1; item_bytes <= 16; item_bytes *= 2) {
    for (const SharedBuffer& each : static_buffers) {
      if (each.distance(address - (item_bytes << 32)) < MOST_STATIC_BYTES) return &each;
    }
  }
  return nullptr;
}

// Whether the process has memory there, other than a thread's stack.
bool is_mapped(const char* address) {
  for (const Fiber* each : every_fiber) {
    if ((unsigned long)(address - each->stack) < STACK_BYTES) return false;
  }
  unsigned char is_resident;
  return !mincore((void*)((unsigned long)address & -getpagesize()), 1, &is_resident);
}

[[noreturn]] void fail_out_of_bounds(const char* address, unsigned long bytes, bool is_write,
                                     Site site) {
  const char* verb = is_write ? "writes" : "reads";
  const Name who = name_of(thread->index);
  const Buffer* meant = underrun_buffer(address);
  if (meant || (meant = nearest_buffer(address))) {
    fail(Fault::memory, site, 0,
         "out of bounds: %s %s %lu bytes at offset %ld of %s, which has %lu bytes%s", who.chars,
         verb, bytes, address - meant->begin, name_of(*meant), meant->bytes,
         meant == &dynamic_buffer ? " by shared_mem=" : "");
  }
  if (launch.may_hide_tensors && is_mapped(address)) {
    fail(Fault::not_emulated, site, 0,
         "%s %s through an address that no pointer parameter gave, as one in a struct or an "
         "integer. Pass that tensor to a pointer parameter, and use that",
         who.chars, verb);
  }
  fail(Fault::memory, site, 0, "out of bounds: %s %s %lu bytes %s", who.chars, verb, bytes,
       (unsigned long)address < FAR ? "through a null pointer, as None or an empty tensor gives"
                                    : "at an address that is in no argument");
}

void require_alignment(const char* address, unsigned long bytes, Site site) {
  // A GPU keeps a local array in registers, and the CPU only minds in its widest accesses.
  if ((unsigned long)address % bytes == 0 || (is_on_stack(address) && bytes < 16)) return;
  const Buffer* buffer = is_on_stack(address) ? nullptr : nearest_buffer(address);
  const Name who = name_of(thread->index);
  if (!buffer) {
    fail(Fault::memory, site, 0, "misaligned access: %s needs an address that is a multiple of %lu",
         who.chars, bytes);
  }
  fail(Fault::memory, site, 0,
       "misaligned access: %s needs an address that is a multiple of %lu, and offset %ld of %s is "
       "%lu past one",
       who.chars, bytes, address - buffer->begin, name_of(*buffer), (unsigned long)address % bytes);
}

}  // namespace emulator
