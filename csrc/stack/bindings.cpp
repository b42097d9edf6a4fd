// One call of the stack: whichever plan suits its masks, for the forward and the backward pass.
#include "bindings.h"

#include <optional>

#include "stack/few_rows.h"

namespace fastsb {
namespace {

// These are h, the masks, the weight, the bias, the gain and the shift.
using Arrays = std::array<A, 6>;
// The fields are those of StackOptions in kernels/arguments.py.
using Options = std::tuple<bool, bool, float, float, int, bool, bool, int, bool>;
// Samples, layers, width, rows, lines, pixels and the filters' size, which is 0 for a dense stack.
using Dimensions = std::array<Index, 7>;

class StackCall {
 public:
  StackCall(A masks, Options options, Dimensions dimensions, bool one_line, bool shared_input,
            bool row_masks, bool channels_last, bool taped, int threads) {
    const auto [norm, fixed, cutoff, slope, half, saturated, pooled, activation, layer_norm] =
        options;
    const auto [samples, layers, width, rows, lines, pixels, kernel] = dimensions;
    settings_ = {nullptr, nullptr, {}, {norm, fixed, {}}, slope, channels_last, pooled};
    StackShape shape{samples, layers, width, rows, shared_input, row_masks, saturated || !taped,
                     cutoff};
    shape.activation = static_cast<Activation>(activation), shape.layer_norm = layer_norm;
    if (kernel == 0 && !layer_norm && rows > 0 && rows <= FewRowsPlan::kMostRows) {
      if (few_rows_.emplace(shape, masks, taped, threads).is_cheaper()) return;
      few_rows_.reset();
    }
    const bool chunked = !taped && (fixed || !norm);
    const Index batch = chunked ? chunk_rows(rows, width, lines * pixels, kernel > 0) : rows;
    const Pass pass = taped ? Pass::kTaped : Pass::kForward;
    tree_.emplace(shape, Grid(batch, lines, pixels, kernel, width, one_line), masks, pass, threads);
  }

  // The floats in the tape, and in the scratch memory of the forward and of the backward pass.
  std::tuple<Index, Index, Index> sizes() const {
    if (few_rows_) {
      return {few_rows_->tape_size(), few_rows_->scratch_size(), few_rows_->scratch_size()};
    }
    return {tree_->tape_size(), tree_->walkers * tree_->scratch(true, false).size,
            tree_->scratch(false, true).size};
  }

  void forward(Arrays inputs, std::array<A, 3> running, A out, A tape, A scratch) const {
    StackInputs in = with_arrays(inputs);
    in.norm.running = running_stats(running);
    tree_ ? kernels().stack_forward(*tree_, in, out, tape, scratch)
          : kernels().few_rows_forward(*few_rows_, in, out, tape, scratch);
  }

  void backward(Arrays inputs, A grad_out, bool grad_is_channels_last, A tape, Arrays to,
                bool weight_is_clear, A scratch) const {
    const StackInputs in = with_arrays(inputs);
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
    tree_ ? kernels().stack_backward(*tree_, in, grad_out, tape, grads, scratch)
          : kernels().few_rows_backward(*few_rows_, in, grad_out, tape, grads, scratch);
  }

 private:
  // Each pass is given the arrays anew, since autograd may move a saved tensor in between.
  StackInputs with_arrays(const Arrays& arrays) const {
    StackInputs in = settings_;
    in.h = arrays[0], in.masks = arrays[1];
    in.layers = {arrays[2], arrays[3], arrays[4], arrays[5]};
    return in;
  }

  StackInputs settings_;
  std::optional<FewRowsPlan> few_rows_;
  std::optional<StackPlan> tree_;
};

}  // namespace

void bind_stack(py::module_& m) {
  py::class_<StackCall>(m, "StackCall")
      .def(py::init<A, Options, Dimensions, bool, bool, bool, bool, bool, int>())
      .def("sizes", &StackCall::sizes)
      .def("forward", &StackCall::forward, kNoGil)
      .def("backward", &StackCall::backward, kNoGil);
}

}  // namespace fastsb
