// Wraps CUTLASS's header of this name, whose 3xTF32 product aborts unless it is built for a GPU.
// It comes last in mma_tensor_op.h, so the headers that it includes do not see the macro.
#pragma once

#define __CUDA_ARCH__ 800
#include_next "cutlass/gemm/warp/mma_tensor_op_fast_f32.h"
#undef __CUDA_ARCH__
