// The kernels that multiply stored rows by queries.
#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_device.h"

namespace sjlt::bindings {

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
