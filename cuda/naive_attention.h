// Reference attention kernels for float32, without tensor cores or tuning.
#pragma once

#include "cuda/attention_layout.cuh"
#include "cuda/cuda_backend.h"

namespace cerl::cuda {

// The caller merges the partial results.
void runNaivePagedAttention(cudaStream_t stream, const PagedAttention& attention, int blocks);
void runNaiveTreeAttention(cudaStream_t stream, const TreeAttention& attention);
// `deltas` is scratch for [rows, query heads] floats.
void runNaiveTreeAttentionBackward(cudaStream_t stream, const TreeAttention& attention,
                                   Matrix outputGradient, Matrix inputGradient, float* deltas);

}  // namespace cerl::cuda
