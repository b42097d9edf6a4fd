#include "dispatch.h"

#include <atomic>
#include <stdexcept>

namespace fastsb {

namespace baseline {
extern const Kernels kTable;
}
namespace avx2 {
extern const Kernels kTable;
}
namespace avx512 {
extern const Kernels kTable;
}

namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> tables;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      tables.push_back(&avx512::kTable);
    }
    tables.push_back(&avx2::kTable);
  }
#endif
  tables.push_back(&baseline::kTable);
  return tables;
}

std::atomic<const Kernels*> active{supported().front()};

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Kernels* table : supported()) names.emplace_back(table->name);
  return names;
}

void select_isa(const std::string& name) {
  for (const Kernels* table : supported()) {
    if (name == table->name) {
      active = table;
      return;
    }
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

const Kernels& kernels() { return *active; }

}  // namespace fastsb
