// Predicts one row after another, with the vectors along the units. For a few rows this beats the
// walk, which would plan its paths and then fill most of its lanes with padding.
#include "entry_points.h"
#include "network/functions.h"

namespace fastsb::FASTSB_ISA {
namespace {

// Returns a vector of an optional array.
FASTSB_INLINE Vec load_or(const float* values, Index i, Index left, float fallback) {
  return values ? load(values + i, left) : splat(fallback);
}

// out = weight in, where `out` has room for whole vectors.
void multiply(const float* weight, Index outputs, Index inputs, const float* in, float* out) {
  constexpr int kRows = 8;
  for (Index first = 0; first < outputs; first += kRows) {
    const float* rows[kRows];
    Vec dots[kRows] = {};
    FASTSB_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = weight + std::min(first + r, outputs - 1) * inputs;
    for_vectors(inputs, [&](Index i, Index left) FASTSB_LAMBDA {
      const Vec x = load(in + i, left);
      FASTSB_UNROLL
      for (int r = 0; r < kRows; ++r) dots[r] = fma(load(rows[r] + i, left), x, dots[r]);
    });
    const Quad totals[] = {sums(dots[0], dots[1], dots[2], dots[3]),
                           sums(dots[4], dots[5], dots[6], dots[7])};
    std::memcpy(out + first, totals, sizeof totals);
  }
}

// Applies the running statistics, if there are any, and then the gain and the shift.
FASTSB_INLINE Vec normalise(Vec x, const LayerArrays& values, const float* mean, const float* var,
                            float eps, Index u, Index left) {
  Vec gain = load_or(values.gain, u, left, 1);
  if (var) x -= load(mean + u, left), gain /= sqrt(load(var + u, left) + eps);
  return fma(x, gain, load_or(values.shift, u, left, 0));
}

void standardise(const float* h, Index width, float* out) {
  std::copy_n(h, width, out);
  for (int pass = 0; pass < 2; ++pass) {
    const float centre = total(out, width) / width;
    for_vectors(width, [&](Index u, Index) { store(out + u, load(out + u) - centre); });
  }
  Vec squares{};
  for_vectors(width, [&](Index u, Index left) {
    squares = fma(load(out + u, left), load(out + u, left), squares);
  });
  const float scale = inverse_std(sum(squares) / width);
  for_vectors(width, [&](Index u, Index) { store(out + u, load(out + u) * scale); });
}

// Updates h in place. `spare` has room for two rows of `pitch` values.
void run_stack(const Operation& op, const float* masks, float* h, float* spare, Index pitch) {
  const Index width = op.width;
  float *product = spare, *other = spare + pitch;
  for (Index k = 0; k < op.layers; ++k) {
    const float* z = masks + (op.layer + k) * width;
    if (!any_live(z, width, op.cutoff)) continue;
    const Layer layer =
        layer_of(op.values[0], {}, {op.norm, op.fixed, op.stats[0]}, k, width, op.weight_size);
    if (op.layer_norm) standardise(h, width, other);
    multiply(layer.values.weight, width, width, op.layer_norm ? other : h, product);
    if (const std::int64_t* counts = op.fixed ? op.stats[0].count : nullptr) {
      // A unit that the running statistics never observed adds nothing.
      for (Index u = 0; u < width; ++u) other[u] = z[u] * (counts[k * width + u] > 0);
      z = other;
    }
    for_vectors(width, [&](Index u, Index left) FASTSB_LAMBDA {
      Vec y = load(product + u) + load_or(layer.values.bias, u, left, 0);
      y = activate(y, op.activation, op.a).value;
      y = normalise(y, layer.values, layer.mean, layer.var, kNormEpsilon, u, left);
      const Vec mask = load(z + u, left), state = load(h + u);
      store(h + u, abs(mask) <= op.cutoff ? state : fma(y, mask, state));
    });
  }
}

// Updates h in place.
void run_operation(const Operation& op, Index inputs, const float* masks, float* h, float* spare,
                   Index pitch) {
  const LayerArrays& values = op.values[0];
  const auto write = [&](auto term) FASTSB_LAMBDA {
    for_vectors(op.width, [&](Index u, Index left) FASTSB_LAMBDA { store(h + u, term(u, left)); });
  };
  switch (op.kind) {
    case Kind::kLinear:
      multiply(values.weight, op.width, inputs, h, spare);
      return write(
          [&](Index u, Index left) { return load(spare + u) + load_or(values.bias, u, left, 0); });
    case Kind::kActivate:
      return write([&](Index u, Index) { return leaky(load(h + u), op.a); });
    case Kind::kBatchNorm:
      return write([&](Index u, Index left) {
        return normalise(load(h + u), values, op.stats[0].mean, op.stats[0].var, op.eps, u, left);
      });
    case Kind::kMask:
      return write([&](Index u, Index left) {
        return load(h + u) * apply_cutoff(load(masks + u, left), op.cutoff);
      });
    default:
      run_stack(op, masks, h, spare, pitch);
  }
}

// Returns whether the network is a chain of the operations above, under the caller's masks.
bool is_supported(const Network& net) {
  for (Index i = 0; i < net.output(); ++i) {
    const Operation& op = net.operations[i];
    const bool has_masks = op.masks >= 0 && net.masks[op.masks].kind == MaskKind::kGiven;
    const bool is_known = (op.kind == Kind::kLinear && !op.transposed) ||
                          (op.kind == Kind::kActivate && op.function == Function::kLeakyRelu) ||
                          op.kind == Kind::kBatchNorm ||
                          (has_masks && (op.kind == Kind::kMask || op.kind == Kind::kStack));
    if (!is_known || op.sources.size() != 1 || op.sources[0] != i) return false;
  }
  return net.members == 1;
}

}  // namespace

bool network_predict_rows(const Network& net, const float* x, Index rows, const float* masks,
                          float* out) {
  if (!is_supported(net) || net.masks.size() != 1) return false;
  Index pitch = 0;
  for (Index v = 0; v <= net.output(); ++v) pitch = std::max(pitch, net.width(v));
  pitch = round_up(pitch, kRowGrain);
  std::vector<float> scratch(3 * pitch);
  float* h = scratch.data();
  for (Index row = 0; row < rows; ++row) {
    std::copy_n(x + row * net.inputs, net.inputs, h);
    for (Index i = 0; i < net.output(); ++i) {
      run_operation(net.operations[i], net.width(i), masks, h, h + pitch, pitch);
    }
    std::copy_n(h, net.outputs(), out + row * net.outputs());
  }
  return true;
}

}  // namespace fastsb::FASTSB_ISA
