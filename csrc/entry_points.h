// The kernels of one instruction set. The build compiles each file that names FASTSB_ISA once for
// each set, with that macro as its namespace.
#pragma once

#include <type_traits>

#include "kernels.h"

namespace fastsb::FASTSB_ISA {

#define FASTSB_DECLARE(name) std::remove_pointer_t<decltype(Kernels::name)> name
FASTSB_DECLARE(any_live);
FASTSB_DECLARE(stack_forward);
FASTSB_DECLARE(stack_backward);
FASTSB_DECLARE(few_rows_forward);
FASTSB_DECLARE(few_rows_backward);
FASTSB_DECLARE(mask_residual_forward);
FASTSB_DECLARE(mask_residual_backward);
FASTSB_DECLARE(uniforms);
FASTSB_DECLARE(dropout_factors);
FASTSB_DECLARE(concrete_forward);
FASTSB_DECLARE(concrete_backward);
FASTSB_DECLARE(gumbel_forward);
FASTSB_DECLARE(gumbel_backward);
FASTSB_DECLARE(structure_forward);
FASTSB_DECLARE(structure_backward);
FASTSB_DECLARE(beta_divergence);
FASTSB_DECLARE(gated_weights_forward);
FASTSB_DECLARE(gated_gradients);
FASTSB_DECLARE(compete_forward);
FASTSB_DECLARE(compete_backward);
FASTSB_DECLARE(keep_winners);
FASTSB_DECLARE(mixture_interval);
FASTSB_DECLARE(linear);
FASTSB_DECLARE(convolution_memory);
FASTSB_DECLARE(convolution_forward);
FASTSB_DECLARE(convolution_backward);
FASTSB_DECLARE(pooled_conv);
FASTSB_DECLARE(sparse_linear);
FASTSB_DECLARE(kumaraswamy_forward);
FASTSB_DECLARE(kumaraswamy_backward);
FASTSB_DECLARE(update);
FASTSB_DECLARE(network_draw);
FASTSB_DECLARE(network_loss);
FASTSB_DECLARE(network_kl);
FASTSB_DECLARE(network_predict);
FASTSB_DECLARE(network_predict_rows);
#undef FASTSB_DECLARE

}  // namespace fastsb::FASTSB_ISA
