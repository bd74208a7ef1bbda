#include "bindings/gradients/feature_sums.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/empty.h>

#include "bindings/gradients/common.h"

namespace sjlt::bindings {
namespace {

struct Request {
  const at::Tensor& terms;
  at::Tensor factors;  // may be undefined
  bool by_channel;
  const std::optional<ChannelStatistics>& statistics;
  bool wants_terms;

  // Of a sample's sums.
  at::IntArrayRef shape() const {
    return by_channel ? terms.sizes().slice(2, 1) : terms.sizes().slice(2);
  }
};

struct Sums {
  at::Tensor of_products;
  at::Tensor of_terms;
};

// As (samples, rows, features, positions) with contiguous positions, or else with one position and
// features in whole words. It is undefined if that would need a copy.
at::Tensor as_kernel_reads(const at::Tensor& tensor, bool by_channel) {
  at::DimVector sizes(tensor.sizes());
  at::DimVector strides(tensor.strides());
  const int64_t samples = sizes[0];
  const int64_t row_size = c10::multiply_integers(tensor.sizes().slice(2));
  at::DimVector shape{samples, sizes[1], row_size, 1};
  if (by_channel && strides[2] == 1 && sizes[2] > 1) {  // the channels are last
    shape = {samples, sizes[1] * row_size / sizes[2], sizes[2], 1};
    std::rotate(sizes.begin() + 2, sizes.begin() + 3, sizes.end());
    std::rotate(strides.begin() + 2, strides.begin() + 3, strides.end());
  } else if (by_channel) {
    shape = {samples, sizes[1], sizes[2], row_size / sizes[2]};
  }
  const std::optional<at::DimVector> new_strides = at::detail::computeStride(sizes, strides, shape);
  if (!new_strides) return {};
  const at::Tensor view = tensor.as_strided(shape, *new_strides);
  const bool is_read = shape[3] > 1 ? view.stride(3) == 1 : is_in_words(view, 2);
  return is_read ? view : at::Tensor();
}

std::optional<Statistics> plain_statistics(const std::optional<ChannelStatistics>& statistics,
                                           const at::Tensor& terms) {
  if (!statistics) return Statistics{};
  const at::Tensor& mean = std::get<0>(*statistics);
  const at::Tensor& variance = std::get<1>(*statistics);
  const auto suits = [&](const at::Tensor& values) {
    return is_plain_memory(values) && values.device() == terms.device() && values.is_contiguous() &&
           values.numel() == terms.size(2) && values.dtype() == mean.dtype();
  };
  if (!suits(mean) || !suits(variance)) return std::nullopt;
  return Statistics{mean.const_data_ptr(), variance.const_data_ptr(), std::get<2>(*statistics),
                    dtype_of(mean)};
}

// The kernels give each sum to one block of threads, or each 128 bytes of features. A few such
// blocks with much to read would leave the GPU idle.
bool has_few_long_sums(const at::Tensor& terms) {
  constexpr int64_t kEnoughBlocks = 32;
  constexpr int64_t kMaxBlockBytes = int64_t{1} << 21;
  const int64_t features_per_block = terms.size(3) > 1 ? 1 : 128 / terms.element_size();
  const int64_t blocks = terms.size(0) * ceil_div(terms.size(2), features_per_block);
  return blocks < kEnoughBlocks && bytes_of(terms) / blocks > kMaxBlockBytes;
}

std::optional<Sums> by_kernel(const Request& request) {
  const bool has_factors = request.factors.defined();
  const at::Tensor& other = has_factors ? request.factors : request.terms;
  if (!suits_cuda_kernels(request.terms) || !is_plain_memory(other) ||
      other.device() != request.terms.device() || other.dtype() != request.terms.dtype() ||
      other.sizes() != request.terms.sizes()) {
    return std::nullopt;
  }
  const at::Tensor terms = as_kernel_reads(request.terms, request.by_channel);
  const at::Tensor factors = has_factors ? as_kernel_reads(other, request.by_channel) : terms;
  const std::optional<Statistics> statistics = plain_statistics(request.statistics, request.terms);
  if (!terms.defined() || !factors.defined() || factors.sizes() != terms.sizes() || !statistics ||
      terms.size(0) * terms.size(2) > INT32_MAX) {
    return std::nullopt;
  }
  if (has_few_long_sums(terms)) return std::nullopt;

  at::DimVector shape{terms.size(0)};
  shape.append(request.shape().begin(), request.shape().end());
  const auto output = [&](bool is_wanted) {
    return is_wanted ? at::empty(shape, terms.options().dtype(sum_type(terms))) : at::Tensor();
  };
  const auto view = [](const at::Tensor& tensor) {
    return View{view_of(tensor).data, tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  };
  Sums sums{output(has_factors), output(request.wants_terms)};
  const FeatureSumsJob job{view(terms),
                           has_factors ? view(factors) : View{},
                           *statistics,
                           terms.size(0),
                           terms.size(1),
                           terms.size(2),
                           terms.size(3),
                           dtype_of(terms),
                           has_factors ? sums.of_products.data_ptr() : nullptr,
                           request.wants_terms ? sums.of_terms.data_ptr() : nullptr};
  with_cuda_backend(terms, [&](auto backend) { backend.feature_sums(job); });
  return sums;
}

Sums by_operations(const Request& request) {
  at::DimVector dims{1};
  for (int64_t dim = 3; request.by_channel && dim < request.terms.dim(); ++dim) dims.push_back(dim);
  const auto sum = [&](const at::Tensor& values) {
    return values.sum(dims, /*keepdim=*/false, sum_type(request.terms));
  };
  Sums sums;
  at::Tensor factors = request.factors;
  if (request.statistics) {
    const auto& [mean, variance, eps] = *request.statistics;
    factors = at::batch_norm(factors.flatten(0, 1), {}, {}, mean, variance, /*training=*/false, 0,
                             eps, /*cudnn_enabled=*/false)
                  .view_as(request.terms);
  }
  if (factors.defined()) sums.of_products = sum(request.terms.mul(factors));
  if (request.wants_terms) sums.of_terms = sum(request.terms);
  return sums;
}

Sums compute(const Request& request) {
  TORCH_CHECK_VALUE(request.terms.dim() >= (request.by_channel ? 3 : 2),
                    "the terms have too few dimensions");
  TORCH_CHECK_VALUE(request.by_channel || !request.statistics, "statistics are for channels");
  const WithoutAutograd guard;
  const std::optional<Sums> sums = by_kernel(request);
  return sums ? *sums : by_operations(request);
}

}  // namespace

at::Tensor feature_sums(const at::Tensor& terms, const std::optional<at::Tensor>& factors,
                        bool by_channel) {
  const Sums sums =
      compute({terms, factors.value_or(at::Tensor()), by_channel, std::nullopt, !factors});
  return factors ? sums.of_products : sums.of_terms;
}

std::pair<at::Tensor, at::Tensor> both_feature_sums(
    const at::Tensor& terms, const at::Tensor& factors, bool by_channel,
    const std::optional<ChannelStatistics>& statistics) {
  const Sums sums = compute({terms, factors, by_channel, statistics, /*wants_terms=*/true});
  return {sums.of_products, sums.of_terms};
}

}  // namespace sjlt::bindings
