// Run-time choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace fastsb {

// The sets that this CPU can run, widest first.
std::vector<std::string> supported_isas();

// Throws std::invalid_argument unless `name` is supported.
void select_isa(const std::string& name);

const Kernels& kernels();

}  // namespace fastsb
