#include "entry_points.h"

#define FASTSB_QUOTE(name) #name
#define FASTSB_NAME(name) FASTSB_QUOTE(name)

namespace fastsb::FASTSB_ISA {

// The table is constant-initialised, so loading the module runs no code that was compiled for this
// instruction set.
extern const Kernels kTable = {
    FASTSB_NAME(FASTSB_ISA),
    any_live,
    stack_forward,
    stack_backward,
    few_rows_forward,
    few_rows_backward,
    mask_residual_forward,
    mask_residual_backward,
    uniforms,
    dropout_factors,
    concrete_forward,
    concrete_backward,
    gumbel_forward,
    gumbel_backward,
    structure_forward,
    structure_backward,
    beta_divergence,
    gated_weights_forward,
    gated_gradients,
    compete_forward,
    compete_backward,
    keep_winners,
    mixture_interval,
    linear,
    convolution_memory,
    convolution_forward,
    convolution_backward,
    pooled_conv,
    sparse_linear,
    kumaraswamy_forward,
    kumaraswamy_backward,
    update,
    network_draw,
    network_loss,
    network_kl,
    network_predict,
    network_predict_rows,
};

}  // namespace fastsb::FASTSB_ISA
