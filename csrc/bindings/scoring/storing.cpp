#include "bindings/scoring/storing.h"

#include <ATen/ops/empty.h>

#include "bindings/backends/with_backend.h"
#include "bindings/scoring/checks.h"

namespace sjlt::bindings {

at::Tensor block_sums(const std::vector<at::Tensor>& tensors, const at::Tensor& multipliers) {
  check_dense("multipliers", multipliers, at::kLong, {kWordsPerBlock}, multipliers);
  const auto size_of = [](const at::Tensor& tensor) {
    return static_cast<int64_t>(tensor.nbytes());
  };
  int64_t blocks = 0;
  for (const at::Tensor& tensor : tensors) {
    check_dense("every tensor", tensor, tensor.scalar_type(), tensor.sizes(), multipliers);
    TORCH_CHECK(tensor.storage().nbytes() >=
                        tensor.storage_offset() * tensor.itemsize() + tensor.nbytes() ||
                    tensor.numel() == 0,
                "a tensor's memory has been freed, as offloading does, so it cannot be read");
    blocks += ceil_div(size_of(tensor), kBlockBytes);
  }
  at::Tensor sums = at::empty({blocks}, multipliers.options());
  BlockSumsJob job{};
  job.multipliers = static_cast<const uint64_t*>(multipliers.const_data_ptr());
  job.out = static_cast<uint64_t*>(sums.data_ptr());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t size = size_of(tensors[i]);
    const int64_t end = job.first_blocks[job.count] + ceil_div(size, kBlockBytes);
    job.tensors[job.count] = {static_cast<const uint8_t*>(tensors[i].const_data_ptr()), size};
    job.first_blocks[++job.count] = end;
    if (job.count < kMaxSummedTensors && i + 1 < tensors.size()) continue;
    if (end > 0) with_backend(multipliers, [&](auto backend) { backend.block_sums(job); });
    job.out += end;
    job.count = 0;
  }
  return sums;
}

std::pair<at::Tensor, at::Tensor> round_rows(const at::Tensor& values, const at::Tensor& steps,
                                             int64_t bits) {
  const int64_t rows = values.size(0);
  check_dense("values", values, at::kDouble, {rows, values.size(1)}, values);
  check_dense("steps", steps, at::kDouble, {rows, 1}, values);
  TORCH_CHECK_VALUE(bits == 1 || bits == 2 || bits == 4, "bits must be 1, 2 or 4");
  RoundingJob job{values.data_ptr<double>(),
                  steps.const_data_ptr<double>(),
                  nullptr,
                  nullptr,
                  rows,
                  values.size(1),
                  static_cast<int>(bits)};
  const at::Tensor codes = at::empty({rows, job.code_bytes()}, values.options().dtype(at::kByte));
  const at::Tensor sums = at::empty({rows, job.parts(), 2}, values.options());
  job.codes = codes.data_ptr<uint8_t>();
  job.sums = sums.data_ptr<double>();
  if (values.numel() > 0) with_backend(values, [&](auto backend) { backend.round_rows(job); });
  return {codes, sums.sum(1)};
}

}  // namespace sjlt::bindings
