// PyTorch's own products take TF32 from a setting of the whole process, which is not ours to
// change.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>

#include "bindings/backends/cuda_backend.h"

namespace sjlt::bindings {

at::Tensor CudaBackend::products_in_tf32(const at::Tensor& rows, const at::Tensor& columns) {
  const auto size = [](const at::Tensor& factor, int dim) {
    return static_cast<int>(factor.size(dim));
  };
  const auto are_features_last = [](const at::Tensor& factor) { return factor.stride(2) == 1; };
  const auto pitch = [&](const at::Tensor& factor) {
    return static_cast<int>(factor.stride(are_features_last(factor) ? 1 : 2));
  };
  const int height = size(rows, 2);
  const int width = size(columns, 2);
  at::Tensor products = at::empty({rows.size(0), height, width}, rows.options());
  const float one = 1;
  const float zero = 0;
  // cuBLAS stores matrices by columns, so it computes the transpose.
  const cublasStatus_t status = cublasGemmStridedBatchedEx(
      at::cuda::getCurrentCUDABlasHandle(), are_features_last(columns) ? CUBLAS_OP_N : CUBLAS_OP_T,
      are_features_last(rows) ? CUBLAS_OP_T : CUBLAS_OP_N, width, height, size(rows, 1), &one,
      columns.const_data_ptr(), CUDA_R_32F, pitch(columns), columns.stride(0),
      rows.const_data_ptr(), CUDA_R_32F, pitch(rows), rows.stride(0), &zero, products.data_ptr(),
      CUDA_R_32F, width, products.stride(0), size(rows, 0), CUBLAS_COMPUTE_32F_FAST_TF32,
      CUBLAS_GEMM_DEFAULT);
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed: ", cublasGetStatusString(status));
  return products;
}

}  // namespace sjlt::bindings
