// Copies tensors into layouts that the kernels read well.
#include <ATen/ops/empty.h>

#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_device.h"
#include "bindings/call.h"

namespace sjlt::bindings {

void CudaBackend::copy_matrices(const std::vector<Copy>& copies, DType dtype) {
  check_launch(cuda::copy_matrices(copies, dtype, current_device().queue()));
}

void CudaBackend::join_pieces(const std::vector<Piece>& pieces, const at::Tensor& out) {
  const cuda::Join join{view_of(out), 0, out.size(0), dtype_of(out)};
  check_launch(cuda::join_pieces(pieces, join, current_device().queue()));
}

at::Tensor CudaBackend::as_operand(const at::Tensor& rows) {
  const int64_t word = 16 / rows.element_size();
  const View in = view_of(rows);
  const int64_t inner = rows.size(-1);
  if (in.stride == 1 && (in.group_stride | in.sample_stride | inner) % word == 0 &&
      reinterpret_cast<uintptr_t>(in.data) % 16 == 0) {
    return rows;
  }
  const int64_t groups = in.group_stride == 0 ? 1 : rows.size(0);
  at::DimVector sizes(rows.sizes());
  sizes.back() = round_up(inner, word);
  at::Tensor packed = at::empty({groups, rows.size(-2), sizes.back()}, rows.options());
  copy_matrices({{in, view_of(packed), groups, rows.size(-2), inner, sizes.back()}},
                dtype_of(rows));
  return rows.dim() == 3 && groups == 1 ? packed.expand(sizes) : packed;
}

}  // namespace sjlt::bindings
