#include "entry_points.h"

#define FASTSB_QUOTE(name) #name
#define FASTSB_NAME(name) FASTSB_QUOTE(name)

namespace fastsb::FASTSB_ISA {

// Constant-initialised: loading the module runs no code compiled for this instruction set.
extern const Kernels kTable = {
    FASTSB_NAME(FASTSB_ISA),
    any_live,
    stack_forward,
    stack_backward,
    stack_predict,
    mask_residual_forward,
    mask_residual_backward,
    uniforms,
    concrete_forward,
    concrete_backward,
    gumbel_forward,
    gumbel_backward,
    structure_forward,
    structure_backward,
    adamw,
    sgd,
};

}  // namespace fastsb::FASTSB_ISA
