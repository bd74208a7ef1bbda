// The four operators, as the dispatcher knows them. All start with (input, size, dim): the result
// has `size` along `dim`. Each one's adjoint takes the same remaining arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace sjlt::bindings {

using SeededSignature = at::Tensor(const at::Tensor&, c10::SymInt size, int64_t dim, int64_t c,
                                   c10::SymInt seed, const std::optional<at::Tensor>& seed_tensor,
                                   c10::SymInt offset, bool unrounded);
using TablesSignature = at::Tensor(const at::Tensor&, c10::SymInt size, int64_t dim,
                                   const at::Tensor& indices, const at::Tensor& signs,
                                   c10::SymInt offset, bool unrounded);

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

template <bool kTransposed>
const auto& seeded_operator() {
  static const auto handle =
      find_operator<SeededSignature>(kTransposed ? "sjlt::transpose" : "sjlt::project");
  return handle;
}

template <bool kTransposed>
const auto& tables_operator() {
  static const auto handle = find_operator<TablesSignature>(kTransposed ? "sjlt::transpose_tables"
                                                                        : "sjlt::project_tables");
  return handle;
}

}  // namespace sjlt::bindings
