// The kernels that write stored rows, and multiply them by queries.
#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_device.h"

namespace sjlt::bindings {

void CudaBackend::block_sums(const BlockSumsJob& job) {
  check_launch(cuda::block_sums(job, current_device().queue()));
}

void CudaBackend::round_rows(const RoundingJob& job) {
  check_launch(cuda::round_rows(job, current_device().queue()));
}

void CudaBackend::to_digits(const DigitJob& job) {
  check_launch(cuda::to_digits(job, current_device().queue()));
}

void CudaBackend::code_products(const CodeJob& job) {
  check_launch(cuda::code_products(job, current_device().queue()));
}

void CudaBackend::float_products(const FloatJob& job) {
  check_launch(cuda::float_products(job, current_device().queue()));
}

}  // namespace sjlt::bindings
