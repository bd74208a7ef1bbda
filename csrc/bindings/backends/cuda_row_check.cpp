// Checks that the rows in a table are in range, and remembers the tables that have passed.
#include <ATen/ops/aminmax.h>

#include <mutex>
#include <unordered_map>

#include "bindings/backends/cuda_backend.h"
#include "bindings/backends/cuda_device.h"

namespace sjlt::bindings {
namespace {

// The tables that have passed the range check, and the state that they were in.
class CheckedTables {
 public:
  bool has(const at::Tensor& indices, int64_t k) {
    const std::lock_guard lock(mutex_);
    const auto found = records_.find(indices.unsafeGetTensorImpl());
    return found != records_.end() && found->second.state == state_of(indices, k);
  }

  void add(const at::Tensor& indices, int64_t k) {
    const std::lock_guard lock(mutex_);
    for (auto record = records_.begin(); record != records_.end();) {
      record = record->second.tensor.expired() ? records_.erase(record) : std::next(record);
    }
    records_.insert_or_assign(indices.unsafeGetTensorImpl(),
                              Record{WeakTensor(indices.getIntrusivePtr()), state_of(indices, k)});
  }

 private:
  using State = std::tuple<int64_t, const void*, int64_t>;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Record {
    WeakTensor tensor;  // keeps the address from being reused, but not the data alive
    State state;
  };

  static State state_of(const at::Tensor& indices, int64_t k) {
    return {indices.unsafeGetTensorImpl()->version_counter().current_version(),
            indices.const_data_ptr(), k};
  }

  std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Record> records_;
};

}  // namespace

// An exception needs the host to wait for the device, so this looks only at tables that have been
// written since it last did, and never during graph capture. What slips past, such as a write
// through `.data`, meets an assertion in the kernel.
void CudaBackend::check_rows(const at::Tensor& indices, int64_t k) {
  // Never destroyed: the interpreter may be gone by then, and tensors can point into it.
  static auto* const checked = new CheckedTables;
  const bool has_version = !indices.is_inference();
  if (has_version && checked->has(indices, k)) return;
  if (is_capturing()) return;
  const auto [lowest, highest] = at::aminmax(indices);
  for (const int64_t row : {lowest.item<int64_t>(), highest.item<int64_t>()}) {
    TORCH_CHECK_INDEX(row >= 0 && row < k, "rand_indices must lie in [0, ", k, "), but holds ",
                      row);
  }
  if (has_version) checked->add(indices, k);
}

}  // namespace sjlt::bindings
