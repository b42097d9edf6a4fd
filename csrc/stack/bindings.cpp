// One call of the stack: its inputs, and whichever plan suits them.
#include "bindings.h"

#include <optional>

#include "stack/few_rows.h"

namespace fastsb {
namespace {

using Arrays = std::array<A, 6>;  // h, masks, weight, bias, gain, shift
// As in kernels/arguments.py.
using Options = std::tuple<bool, bool, float, float, int, bool, bool, int, bool>;

class StackCall {
 public:
  StackCall(Arrays inputs, std::array<A, 3> running, Options options, Sizes masks, Sizes image,
            Index kernel, bool one_line, bool shared_input, bool row_masks, bool channels_last,
            bool taped, int threads) {
    const auto [norm, fixed, cutoff, slope, half, saturated, pooled, activation, layer_norm] =
        options;
    const auto [rows, lines, pixels] = image;
    in_ = {inputs[0],
           inputs[1],
           {inputs[2], inputs[3], inputs[4], inputs[5]},
           {norm, fixed, running_stats(running)},
           slope,
           channels_last,
           pooled};
    StackShape shape{
        masks[0], masks[1], masks[2], rows, shared_input, row_masks, saturated || !taped, cutoff};
    shape.activation = static_cast<Activation>(activation), shape.layer_norm = layer_norm;
    if (kernel == 0 && !layer_norm && rows > 0 && rows <= FewRowsPlan::kMostRows) {
      if (few_rows_.emplace(shape, in_.masks, taped, threads).is_cheaper()) return;
      few_rows_.reset();
    }
    const bool chunked = !taped && (fixed || !norm);
    const Index batch = chunked ? chunk_rows(rows, shape.width, lines * pixels, kernel > 0) : rows;
    const Pass pass = taped ? Pass::kTaped : Pass::kForward;
    tree_.emplace(shape, Grid(batch, lines, pixels, kernel, shape.width, one_line), in_.masks, pass,
                  threads);
  }

  Index tape_size() const { return tree_ ? tree_->tape_size() : few_rows_->tape_size(); }

  Index scratch_size(bool backward) const {
    if (few_rows_) return few_rows_->scratch_size();
    return tree_->walkers * tree_->scratch(!backward, backward).size;
  }

  void forward(A out, A tape, A scratch) const {
    tree_ ? kernels().stack_forward(*tree_, in_, out, tape, scratch)
          : kernels().few_rows_forward(*few_rows_, in_, out, tape, scratch);
  }

  void backward(A grad_out, bool grad_is_channels_last, A tape, Arrays to, bool weight_is_clear,
                A scratch) const {
    const StackGrads grads{
        to[0], to[1], {to[2], to[3], to[4], to[5]}, weight_is_clear, grad_is_channels_last};
    const StackShape& shape = tree_ ? static_cast<const StackShape&>(*tree_) : *few_rows_;
    const Index units = shape.layers * shape.width;
    for (float* grad : {grads.layers.bias, grads.layers.gain, grads.layers.shift}) {
      if (grad) std::fill_n(grad, units, 0.0f);
    }
    if (grads.masks) {
      std::fill_n(grads.masks, shape.samples * units * (shape.row_masks ? shape.rows : 1), 0.0f);
    }
    tree_ ? kernels().stack_backward(*tree_, in_, grad_out, tape, grads, scratch)
          : kernels().few_rows_backward(*few_rows_, in_, grad_out, tape, grads, scratch);
  }

 private:
  StackInputs in_;
  std::optional<FewRowsPlan> few_rows_;
  std::optional<StackPlan> tree_;
};

}  // namespace

void bind_stack(py::module_& m) {
  using namespace py::literals;
  py::class_<StackCall>(m, "StackCall")
      .def(py::init<Arrays, std::array<A, 3>, Options, Sizes, Sizes, Index, bool, bool, bool, bool,
                    bool, int>(),
           "inputs"_a, "running"_a, "options"_a, "masks"_a, "image"_a, "kernel"_a, "one_line"_a,
           "shared_input"_a, "row_masks"_a, "channels_last"_a, "taped"_a, "threads"_a)
      .def("tape_size", &StackCall::tape_size)
      .def("scratch_size", &StackCall::scratch_size, "backward"_a)
      .def("forward", &StackCall::forward, "out"_a, "tape"_a, "scratch"_a, kNoGil)
      .def("backward", &StackCall::backward, "grad_out"_a, "grad_is_channels_last"_a, "tape"_a,
           "grads"_a, "weight_is_clear"_a, "scratch"_a, kNoGil);
}

}  // namespace fastsb
