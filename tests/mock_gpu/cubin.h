// What the driver learns from a cubin: its kernels, and the parameters and threads that each takes.
// NVIDIA does not document these records; `cuobjdump -elf` prints them by name.
#pragma once

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

struct KernelInfo {
  struct Parameter { size_t offset, size; };
  std::map<int, Parameter> parameters;
  size_t most_threads = 1024;

  size_t parameter_bytes() const {
    return parameters.empty() ? 0 : parameters.rbegin()->second.offset + parameters.rbegin()->second.size;
  }
};

struct Cubin {
  std::map<std::string, KernelInfo> kernels;
  std::string source;  // which sitecustomize.py has put behind the file

  static bool is_one(const char* image) {
    return !memcmp(image, ELFMAG, SELFMAG) && at<Elf64_Ehdr>(image).e_machine == EM_CUDA;
  }

  explicit Cubin(const char* image) {
    const auto header = at<Elf64_Ehdr>(image);
    const auto section = [&](int n) { return at<Elf64_Shdr>(image + header.e_shoff + n * header.e_shentsize); };
    const char* names = image + section(header.e_shstrndx).sh_offset;
    const std::string prefix = ".nv.info.";
    for (int n = 0; n < header.e_shnum; n++)
      if (const std::string name = names + section(n).sh_name; name.rfind(prefix, 0) == 0)
        kernels[name.substr(prefix.size())] = described(image + section(n).sh_offset, section(n).sh_size);
    source = image + std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                              header.e_phoff + header.e_phnum * header.e_phentsize);
  }

 private:
  template <class T> static T at(const char* place) {
    T value;
    memcpy(&value, place, sizeof value);
    return value;
  }

  // A record is a format, an attribute and two bytes, which in one format are the length of the rest.
  static KernelInfo described(const char* record, size_t bytes) {
    enum { EIFMT_SVAL = 4, EIATTR_MAX_THREADS = 0x05, EIATTR_KPARAM_INFO = 0x17 };
    KernelInfo info;
    for (const char* end = record + bytes; record < end;) {
      const char* value = record + 4;
      if (record[1] == EIATTR_KPARAM_INFO)
        info.parameters[at<uint16_t>(value + 4)] = {at<uint16_t>(value + 6), at<uint32_t>(value + 8) >> 18};
      if (record[1] == EIATTR_MAX_THREADS)
        info.most_threads = at<uint32_t>(value) * at<uint32_t>(value + 4) * at<uint32_t>(value + 8);
      record = value + (record[0] == EIFMT_SVAL ? at<uint16_t>(record + 2) : 0);
    }
    return info;
  }
};
