// What the bindings see of the kernels: their arguments, and one table of entry points for each
// instruction set. Arrays are dense and row-major, and Python has checked them.
#pragma once

#include <cstdint>

namespace fastsb {

using Index = std::int64_t;

constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
constexpr Index round_up(Index n, Index d) { return ceil_div(n, d) * d; }

struct Network;
class StackPlan;
struct BetaKL;
struct FewRowsPlan;
class NetworkCall;

// Holds the parameters of a layer or a stack, or their gradients. Any pointer may be null, except
// the weight among the parameters.
struct LayerArrays {
  float *weight, *bias, *gain, *shift;
};

// Each array is (L, M), or null if no statistics are tracked.
struct RunningStats {
  float *mean, *var;
  std::int64_t* count;
};

struct Norm {
  bool on;
  bool fixed;  // If it is set, the running statistics normalise and are not updated.
  RunningStats running;
};

// The order is that of ACTIVATIONS in kernels/arguments.py. ReLU is a LeakyReLU of slope zero.
enum class Activation { kLeakyRelu, kGelu, kSilu };

struct StackInputs {
  const float *h, *masks;
  LayerArrays layers;
  Norm norm;
  float slope;
  bool channels_last;  // This is the layout of h, the output and the gradient of h.
  bool pooled;         // If it is set, the output is the mean over the pixels.
};

// The gradients have their inputs' shapes, and are null where they are not wanted. The small ones
// start at zero.
struct StackGrads {
  float *h, *masks;
  LayerArrays layers;
  bool weight_is_clear;       // If it is set, dW already holds zeros.
  bool out_is_channels_last;  // This is the layout of the incoming gradient.
};

// Holds a block's output y, (outer, width, inner), and its mask (width).
struct MaskedBlock {
  const float *y, *mask;
  Index outer, width, inner;
  float cutoff;
};

// Describes `samples` draws from logits of shape (rows, classes). Concrete draws have one class.
struct Relaxation {
  const float* logits;
  Index samples, rows, classes;
  std::uint64_t seed;
  float temperature;
};

// The state of a Mersenne Twister, MT19937.
struct Twister {
  static constexpr Index kWords = 624;
  std::uint32_t* words;
  Index used;
};

struct Structure {
  const float *a, *b;
  Index samples, layers, width;
  std::uint64_t seed;
  float temperature;
};

// Gaussian weights (blocks, rows, inputs) and their gates' logits (blocks, gates), where `gates`
// is `inputs`, 1 or 0.
struct GatedWeights {
  const float *mean, *log_std, *logits;
  Index blocks, rows, inputs, gates;
};

struct GatedGrads {
  float *mean, *log_std, *logits;
};

struct GateNoise {
  std::uint64_t seed;
  float temperature;
  bool hard;
  // Given room for a value for each gate, forward keeps the noise and backward does not redraw it.
  float* kept = nullptr;
};

// What the backward pass of a draw of the weights reads. A spread is a draw less its mean. The
// gradient of the means may overwrite `grad_out`.
struct GatedDraw {
  GateNoise noise;
  const float *grad_out, *spreads;
};

// The KL of weights and gates, times `weight`. `prior` holds ln pi and then ln(1 - pi).
struct GatedKl {
  const float* prior;
  bool weighted;
  float weight;
  float *value, *grad_prior;
};

// h is (outer, size, inner): the `size` values of a block lie `inner` apart.
struct Blocks {
  const float* h;
  Index outer, size, inner;
};

struct WinnerNoise {
  std::uint64_t seed;
  float temperature;
  bool scaled;  // If it is set, the output is the draw times h.
};

// How a window moves along one axis of an image.
struct Sweep {
  Index size, stride, padding, dilation;

  Index positions(Index length) const {
    return (length + 2 * padding - (size - 1) * dilation - 1) / stride + 1;
  }
};

// The sizes and options of a convolution, the competition of its filters, and max pooling. The
// sweeps are down, then across. A pool has no dilation, and is absent if it keeps every pixel.
struct ConvShape {
  Index images, channels, height, width, filters;
  Sweep filter[2], pool[2];
  Index competitors;
  bool relu;
  bool hard;               // The largest of a block wins, and nothing is drawn.
  bool channels_last;      // This is the layout of x, and the order of the noise.
  bool out_channels_last;  // This is the layout of the output.
};

// The weight is laid out as in torch. The bias may be null.
struct Convolution {
  ConvShape shape;
  const float *x, *weight, *bias;
  std::uint64_t seed;
  float temperature;
};

// The gradients of x and of the bias may be null, and that of x may overwrite x.
struct ConvGrads {
  float *x, *weight, *bias;
};

// These sizes count floats.
struct ConvMemory {
  Index output, tape, scratch;
};

// x is (images, height, width, channels), and weight as in torch. bias may be null.
struct PooledConv {
  const float *x, *weight, *bias;
  Index images, height, width, channels, filters, kernel_height, kernel_width;
  bool pairs;  // If it is set, neighbouring filters compete. Otherwise the activation is a ReLU.
};

// x is (rows, features) and weight (outputs, inputs). Input j is feature index[j], or with a null
// index feature j. bias may be null.
struct SparseLinear {
  const float *x, *weight, *bias;
  const std::int64_t* index;
  Index rows, features, inputs, outputs;
};

// Describes x (rows, inputs) times the transpose of weight (outputs, inputs), with at least one
// input. Either may lie in memory as its transpose. bias may be null.
struct Linear {
  const float *x, *weight, *bias;
  Index rows, inputs, outputs;
  bool x_is_transposed, weight_is_transposed;
};

// Each column of means (components, columns) is a mixture of Gaussians. The scales have these
// strides, which are zero along an axis that shares them. A component's own quantile at the level
// `tail` lies z <= 0 of its scales from its mean.
struct MixtureInterval {
  const float *means, *scales, *weights;
  Index components, columns, scale_component_stride, scale_column_stride;
  float tail, z;
};

struct Kumaraswamy {
  const float *log_a, *log_b;
  Index n;
  std::uint64_t seed;
  double alpha;
};

// Holds the first `layers` slices, of `size` values each, of a parameter and its optimiser state.
struct Update {
  float* param;
  const float* grad;
  float *first, *second;
  std::int64_t* steps;
  Index layers, size;
  double lr, weight_decay;
};

// Describes AdamW, or SGD with the momentum beta1.
struct UpdateRule {
  bool adam;
  double beta1, beta2, eps;
};

struct Kernels {
  const char* name;
  bool (*any_live)(const float* z, Index n, float cutoff);
  void (*stack_forward)(const StackPlan&, const StackInputs&, float* out, float* tape,
                        float* scratch);
  void (*stack_backward)(const StackPlan&, const StackInputs&, const float* grad_out, float* tape,
                         const StackGrads&, float* scratch);
  void (*few_rows_forward)(const FewRowsPlan&, const StackInputs&, float* out, float* tape,
                           float* scratch);
  void (*few_rows_backward)(const FewRowsPlan&, const StackInputs&, const float* grad_out,
                            float* tape, const StackGrads&, float* scratch);
  void (*mask_residual_forward)(const MaskedBlock&, const float* h, float* out, int threads);
  void (*mask_residual_backward)(const MaskedBlock&, const float* grad_out, float* grad_y,
                                 float* grad_mask, int threads);
  void (*uniforms)(std::uint64_t seed, Index sample, Index first, Index n, float* out);
  void (*dropout_factors)(Twister&, double keep_rate, Index n, float* out);
  void (*concrete_forward)(const Relaxation&, bool hard, float* out, int threads);
  void (*concrete_backward)(const Relaxation&, const float* grad_out, float* grad, int threads);
  void (*gumbel_forward)(const Relaxation&, bool hard, float* out, int threads);
  void (*gumbel_backward)(const Relaxation&, const float* grad_out, float* grad, int threads);
  void (*structure_forward)(const Structure&, bool hard, float* masks, std::int64_t* depths,
                            int threads);
  void (*structure_backward)(const Structure&, const std::int64_t* depths, const float* grad_masks,
                             float* grad_a, float* grad_b, int threads);
  void (*beta_divergence)(const BetaKL&, float* out, float* grad_a, float* grad_b);
  void (*gated_weights_forward)(const GatedWeights&, const GateNoise&, float* out, float* spreads,
                                int threads);
  // The gradients through a draw, those of the KL with its value, or their sum. One may be null.
  void (*gated_gradients)(const GatedWeights&, const GatedDraw*, const GatedKl*, const GatedGrads&,
                          int threads);
  void (*compete_forward)(const Blocks&, const WinnerNoise&, float* out, float* kl, int threads);
  void (*compete_backward)(const Blocks&, const WinnerNoise&, const float* grad_out, float grad_kl,
                           float* grad, int threads);
  void (*keep_winners)(const Blocks&, const float* values, float* out, int threads);
  void (*mixture_interval)(const MixtureInterval&, float* ends, int threads);
  void (*linear)(const Linear&, float* out, int threads);
  ConvMemory (*convolution_memory)(const ConvShape&, int threads);
  // Returns the summed KL of the winners. The tape is null if no backward pass will follow.
  double (*convolution_forward)(const Convolution&, float* out, float* tape, float* scratch,
                                int threads);
  void (*convolution_backward)(const Convolution&, const float* grad_out, float grad_kl,
                               float* tape, const ConvGrads&, float* scratch, int threads);
  void (*pooled_conv)(const PooledConv&, float* out, int threads);
  bool (*sparse_linear)(const SparseLinear&, float* out, int threads);
  void (*kumaraswamy_forward)(const Kumaraswamy&, float* log_probs, float* kl, int threads);
  void (*kumaraswamy_backward)(const Kumaraswamy&, const float* grad_log_probs, double grad_kl,
                               float* grad_a, float* grad_b, int threads);
  void (*update)(const Update*, Index count, const UpdateRule&, int threads);
  // The first function draws a step's masks, and returns false if some sticks are not valid. The
  // third returns the weighted KL term, and writes the gradients of the masks' parameters.
  bool (*network_draw)(NetworkCall&, const std::int64_t* seeds, int threads);
  void (*network_loss)(NetworkCall&);
  double (*network_kl)(NetworkCall&, double kl_weight);
  void (*network_predict)(NetworkCall&);
  // This function returns false, and does nothing, for a network that it has no code for.
  bool (*network_predict_rows)(const Network&, const float* x, Index rows, const float* masks,
                               float* out);
};

}  // namespace fastsb
