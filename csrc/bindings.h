// What the bindings share. Arrays arrive as addresses (0 for none) that fastsb.kernels.cpu has
// checked and keeps alive; nothing here knows of torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "dispatch.h"

namespace py = pybind11;

namespace fastsb {

// An array argument, which converts to whichever pointer the kernel takes.
struct Address {
  std::uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

using A = Address;
using Seed = std::uint64_t;
using Sizes = std::array<Index, 3>;
constexpr py::call_guard<py::gil_scoped_release> kNoGil{};

inline LayerArrays layer_arrays(const std::array<A, 4>& a) { return {a[0], a[1], a[2], a[3]}; }
inline RunningStats running_stats(const std::array<A, 3>& a) { return {a[0], a[1], a[2]}; }

void bind_stack(py::module_& m);
void bind_network(py::module_& m);
void bind_chain(py::module_& m);
void bind_convolution(py::module_& m);

}  // namespace fastsb

template <>
struct py::detail::type_caster<fastsb::Address> {
  PYBIND11_TYPE_CASTER(fastsb::Address, const_name("int"));
  bool load(handle source, bool) {
    value.value = reinterpret_cast<std::uintptr_t>(PyLong_AsVoidPtr(source.ptr()));
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    return false;
  }
};
