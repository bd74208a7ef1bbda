// Derivatives. The operators are linear: a tangent goes through the operator itself, and a
// gradient through its adjoint.
//
// This is written the way PyTorch's own operators are, because a custom Function cannot serve
// torch.func, forward mode and torch.compile all at once.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>
#include <torch/version.h>

#include "bindings/operators/operators.h"

// Earlier versions have other interfaces for compiled autograd.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 8
#define SJLT_COMPILED_AUTOGRAD
#include <torch/csrc/dynamo/compiled_autograd.h>
#endif

namespace sjlt::bindings {
namespace {

namespace autograd = torch::autograd;

// An argument, kept for the backward pass.
template <class T>
struct Saved {
  T value;

  explicit Saved(T argument) : value(std::move(argument)) {}
  T get() const { return value; }
};

// Compiled autograd makes a number in an IValue an input of its graph, so a new seed or offset
// does not compile it again.
template <>
struct Saved<c10::SymInt> {
  at::IValue value;

  explicit Saved(const c10::SymInt& argument) : value(argument) {}
  c10::SymInt get() const { return value.toSymInt(); }
};

// Tables are too large to copy. Writing to them before the backward pass is an error, as for any
// saved tensor.
template <>
struct Saved<const at::Tensor&> {
  autograd::SavedVariable value;

  explicit Saved(const at::Tensor& argument) : value(argument, /*is_output=*/false) {}
  at::Tensor get() const { return value.unpack(); }
};

// The seed tensor is copied, since DistributedDataParallel rewrites buffers at every forward pass.
template <>
struct Saved<const std::optional<at::Tensor>&> {
  std::optional<at::Tensor> value;

  explicit Saved(const std::optional<at::Tensor>& argument) {
    if (argument) value = argument->clone();
  }
  std::optional<at::Tensor> get() const { return value; }
};

template <auto kAdjoint, class... Arguments>
class Backward : public autograd::Node {
 public:
  explicit Backward(Arguments... arguments) : saved_(std::in_place, arguments...) {}

  std::string name() const override { return "SJLTBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    saved_.reset();
  }

#ifdef SJLT_COMPILED_AUTOGRAD
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& key) const override {
    TORCH_CHECK(saved_.has_value(), autograd::ERR_BACKWARD_TWICE);
    const auto collect = [&](const auto& value) {
      if constexpr (std::is_same_v<decltype(value), const autograd::SavedVariable&>) {
        key.collect(value, /*is_output=*/false);
      } else {
        key.collect(value);
      }
    };
    std::apply([&](const auto&... saved) { (collect(saved.value), ...); }, *saved_);
  }

  // Puts a call of the adjoint into the graph, with stand-ins for what was saved.
  autograd::variable_list apply_with_saved(
      const autograd::variable_list& gradients,
      torch::dynamo::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    TORCH_CHECK(saved_.has_value(), autograd::ERR_BACKWARD_TWICE);
    std::vector<at::IValue> arguments;
    const auto stand_in = [&](auto& saved) {
      swap.before(saved.value);
      arguments.emplace_back(saved.get());
      swap.after(saved.value);
    };
    std::apply([&](auto&... saved) { (stand_in(saved), ...); }, *saved_);

    std::vector<at::TypePtr> types;
    for (const at::Argument& argument : c10::ArrayRef(kAdjoint().schema().arguments()).slice(1))
      types.push_back(argument.real_type());
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        swap.get_py_compiler(), name(), call_adjoint, types, /*is_custom_function=*/true);
    using Outputs = compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>;
    return compiler->call_function(swap.get_py_compiler(), "apply_functional", function, gradients,
                                   arguments,
                                   Outputs::pack(compiled::get_input_metadata(next_edges())));
  }
#endif

 private:
  static autograd::variable_list call_adjoint(const autograd::variable_list& gradients,
                                              const std::vector<at::IValue>& arguments) {
    if (!gradients[0].defined()) return {at::Tensor()};
    std::vector<at::IValue> stack{gradients[0]};
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    kAdjoint().callBoxed(stack);
    return {stack[0].toTensor()};
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(saved_.has_value(), autograd::ERR_BACKWARD_TWICE);
    if (!gradients[0].defined()) return {at::Tensor()};
    const auto adjoint = [&](const auto&... saved) {
      return kAdjoint().call(gradients[0], saved.get()...);
    };
    return {std::apply(adjoint, *saved_)};
  }

  std::optional<std::tuple<Saved<Arguments>...>> saved_;
};

// PyTorch versions differ in the kind of pointer that holds a node.
template <class Node, class... Arguments>
auto make_node(const Arguments&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(arguments...);
  } else {
    return std::shared_ptr<Node>(new Node(arguments...), [](auto* node) { deleteNode(node); });
  }
}

template <auto kOperator, auto kAdjoint, class Signature>
struct Linear;

template <auto kOperator, auto kAdjoint, class... Rest>
struct Linear<kOperator, kAdjoint, at::Tensor(const at::Tensor&, c10::SymInt, int64_t, Rest...)> {
  static at::Tensor apply(c10::DispatchKeySet keys, const at::Tensor& input, c10::SymInt size,
                          int64_t dim, Rest... rest) {
    at::Tensor output = [&] {
      const at::AutoDispatchBelowADInplaceOrView guard;
      return kOperator().redispatch(keys & c10::after_ADInplaceOrView_keyset, input, size, dim,
                                    rest...);
    }();
    if (autograd::compute_requires_grad(input)) {
      const auto node = make_node<Backward<kAdjoint, c10::SymInt, int64_t, Rest...>>(
          input.sym_size(dim), dim, rest...);
      node->set_next_edges(autograd::collect_next_edges(input));
      autograd::set_history(output, node);
    }
    if (const at::Tensor& tangent = input._fw_grad(/*level=*/0); tangent.defined()) {
      output._set_fw_grad(kOperator().call(tangent, std::move(size), dim, rest...), /*level=*/0,
                          /*is_inplace_op=*/false);
    }
    return output;
  }
};

template <bool kTransposed>
void register_derivatives(torch::Library& library, const char* seeded, const char* tables) {
  using Seeded =
      Linear<seeded_operator<kTransposed>, seeded_operator<!kTransposed>, SeededSignature>;
  using Tables =
      Linear<tables_operator<kTransposed>, tables_operator<!kTransposed>, TablesSignature>;
  library.impl(seeded, TORCH_FN(Seeded::apply));
  library.impl(tables, TORCH_FN(Tables::apply));
}

}  // namespace

TORCH_LIBRARY_IMPL(sjlt, Autograd, library) {
  register_derivatives<false>(library, "project", "project_tables");
  register_derivatives<true>(library, "transpose", "transpose_tables");
}

}  // namespace sjlt::bindings
