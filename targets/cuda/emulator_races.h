// Races between blocks. A part of emulator.cpp.
//
// ThreadSanitizer cannot see them, since blocks run one after another on the same fibers. But on a
// GPU nothing orders the blocks of a launch. So any byte of global memory that two of them touch is
// a race, unless they only load it, or only update it atomically.
#pragma once

namespace races {

struct History {
  unsigned first_block : 28;  // wraps around, after more blocks than can be emulated
  unsigned has_others : 1;
  unsigned kinds : 3;
};

void report(const Access& access, unsigned earlier) {
  // A list of strings, with one for each function that has been inlined there.
  char places[4096] = {};
  __sanitizer_symbolize_pc((char*)access.site - 1, "%s:%l", places, sizeof places - 2);
  const char* place = nullptr;
  for (const char* x = places; *x && !place; x += strlen(x) + 1) place = strstr(x, "kernel.cpp");
  stop("data race between blocks at %s: byte %zu of a buffer is %s, and another block has %s it",
       place ? place : "an unknown line", access.offset,
       access.kind == LOAD ? "read" : access.kind == STORE ? "written" : "updated atomically",
       earlier & STORE ? "written" : earlier & ~access.kind & ATOMIC ? "updated" : "read");
}

void check(const Access& access) {
  if (access.is_shared()) return;
  History* first = shadow_of<History>(access.buffer) + access.offset;
  const size_t room = access.buffer->size - access.offset;
  for (History* byte = first; byte < first + (access.size < room ? access.size : room); byte++) {
    const unsigned earlier = byte->kinds;
    if (!earlier) byte->first_block = block_number;
    byte->has_others |= byte->first_block != block_number;
    byte->kinds |= access.kind;
    if (byte->has_others && byte->kinds != LOAD && byte->kinds != ATOMIC) report(access, earlier);
  }
}

}  // namespace races
