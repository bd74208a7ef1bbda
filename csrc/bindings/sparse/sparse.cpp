#include "bindings/sparse/sparse.h"

#include <ATen/ops/_sparse_csr_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bindings/backends/with_backend.h"
#include "cuda/plan/sparse.h"

namespace sjlt::bindings {
namespace {

// A result is many times the size of its sparse input, so on the CPU its page faults would take
// most of the time. Like NumPy, this asks for huge pages.
at::Tensor large_result(at::IntArrayRef sizes, const at::TensorOptions& options) {
  at::Tensor result = at::empty(sizes, options);
#ifdef MADV_HUGEPAGE  // only Linux has it
  if (result.is_cpu() && result.nbytes() >= size_t{4} << 20) {
    auto* data = static_cast<char*>(result.data_ptr());
    const size_t lead = reinterpret_cast<uintptr_t>(data) % getpagesize();
    madvise(data - lead, lead + result.nbytes(), MADV_HUGEPAGE);
  }
#endif
  return result;
}

Indices indices_of(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type == at::kLong || type == at::kInt,
                   "sparse indices must be int32 or int64, but are ", type);
  return {view_of(tensor).data, type == at::kLong};
}

// A pattern, with the tensors that keep its memory alive. It has entries.
struct HeldPattern : Pattern {
  at::Tensor held_major;
  at::Tensor held_minor;

  HeldPattern(const PatternArguments& given, const at::Tensor& input)
      : Pattern{given.compressed, {}, {}, given.lines, given.length, given.minor.numel()},
        held_major(given.major.contiguous()),
        held_minor(given.minor.contiguous()) {
    check_same_device("the sparse indices", held_major, input);
    check_same_device("the sparse indices", held_minor, input);
    major = indices_of(held_major);
    minor = indices_of(held_minor);
    TORCH_CHECK_VALUE(entries > 0 && lines > 0 && length > 0 &&
                          held_major.numel() == (compressed ? lines + 1 : entries),
                      "the sparse tensor's indices do not fit its shape");
  }
};

struct SparseCall {
  HeldPattern pattern;
  at::Tensor values;
  std::optional<TableTensors> tables;
  Matrix matrix;
  SparseJob job{};

  template <class Backend>
  SparseCall(Backend /*backend*/, const PatternArguments& where, const at::Tensor& stored,
             const MatrixArguments& given, bool samples_are_lines)
      : pattern(where, stored), values(stored.resolve_neg().contiguous()) {
    const int64_t k = given.k;
    const int64_t c = given.c;
    const int64_t d = samples_are_lines ? pattern.length : pattern.lines;
    check_matrix_sizes(d, k, c, given.offset);
    TORCH_CHECK_VALUE(values.numel() == pattern.entries, "the sparse tensor has ", pattern.entries,
                      " indices, but ", values.numel(), " values");
    job = {pattern,
           values.const_data_ptr(),
           d,
           static_cast<int32_t>(k),
           static_cast<int32_t>(c),
           dtype_of(values)};
    if (given.tables) {
      const Tables view =
          tables.emplace(values, given.tables->first, given.tables->second, given.offset, d).view();
      TORCH_CHECK_VALUE(view.c == c, "the tables must have ", c, " columns, but have ", view.c);
      Backend::check_rows(given.tables->first, k);
      matrix = view;
    } else {
      matrix = checked_seed(values, given.seed, given.seed_tensor, given.offset);
    }
  }

  LineSink sink(LineSink::Mode mode, bool unrounded) const {
    TORCH_CHECK_VALUE(pattern.compressed, "the pattern must be compressed");
    return {mode, unrounded, 1 / std::sqrt(static_cast<double>(job.c)), nullptr, nullptr, {}};
  }
  at::Tensor empty(at::IntArrayRef sizes, bool unrounded) const {
    return large_result(
        sizes, values.options().dtype(unrounded ? sum_type(values) : values.scalar_type()));
  }
};

template <class Backend>
void run_checked(Backend backend, const Pattern& pattern, const std::function<void()>& work,
                 const IndexCopies& copies = {}) {
  TORCH_CHECK_VALUE(backend.with_checked(pattern, work, copies),
                    "the sparse tensor's indices are malformed");
}

// Gives `run` the work to do, and returns the tensor that this fills.
template <class Backend, class Run>
at::Tensor sample_with(Backend backend, const HeldPattern& held, const at::Tensor& a,
                       const at::Tensor& b, const Run& run) {
  check_same_device("b", b, a);
  at::DimVector sizes(a.sizes());
  TORCH_CHECK_VALUE((a.dim() == 2 || a.dim() == 3) && a.numel() > 0,
                    "a must be 2-D or 3-D, and not empty");
  sizes[a.dim() - 2] = held.length;
  TORCH_CHECK_VALUE(held.compressed && a.size(-2) == held.lines && b.sizes().equals(sizes) &&
                        a.scalar_type() == b.scalar_type(),
                    "the operands do not fit the pattern");
  sizes.pop_back();
  sizes.back() = held.entries;
  at::Tensor result = at::empty(sizes, a.options());
  const auto sample = [&] {
    const at::Tensor left = backend.as_operand(a.resolve_neg());
    const at::Tensor right = backend.as_operand(b.resolve_neg());
    backend.sample_product({held, view_of(left), view_of(right), result.data_ptr(),
                            result.numel() / held.entries, a.size(-1), dtype_of(a)});
  };
  run(sample);
  return result;
}

}  // namespace

bool prefers_lines(int64_t samples, int64_t entries, int64_t k, int64_t c, bool to_csr,
                   bool on_cuda) {
  const SparseSizes sizes{samples, entries, k, c};
  return to_csr ? lines_beat_sorting(sizes) : !on_cuda || cuda::lines_beat_scatter(sizes);
}

at::Tensor project_lines(const PatternArguments& pattern, const at::Tensor& values,
                         const MatrixArguments& matrix, bool unrounded, bool check) {
  return with_backend(values, [&](auto backend) {
    const SparseCall call(backend, pattern, values, matrix, true);
    at::Tensor result = call.empty({call.pattern.lines, call.job.k}, unrounded);
    LineSink sink = call.sink(LineSink::Mode::kDense, unrounded);
    sink.values = result.data_ptr();
    const auto project = [&] { backend.project_lines(call.job, call.matrix, sink); };
    check ? run_checked(backend, call.pattern, project) : project();
    return result;
  });
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> project_lines_to_csr(const PatternArguments& pattern,
                                                                    const at::Tensor& values,
                                                                    const MatrixArguments& matrix,
                                                                    bool unrounded) {
  return with_backend(values, [&](auto backend) {
    const SparseCall call(backend, pattern, values, matrix, true);
    const int64_t segments = ceil_div(int64_t{call.job.k}, kSegmentRows);
    at::Tensor starts =
        at::zeros({call.pattern.lines * segments + 1}, values.options().dtype(at::kLong));
    LineSink sink = call.sink(LineSink::Mode::kCount, unrounded);
    sink.starts = starts.data_ptr<int64_t>() + 1;
    const auto count = [&] {
      backend.project_lines(call.job, call.matrix, sink);
      starts.cumsum_(0);
    };
    run_checked(backend, call.pattern, count);

    const auto entries = starts[-1].item<int64_t>();
    const bool wide = call.pattern.minor.wide || entries > INT32_MAX;
    const at::Tensor rows =
        large_result({entries}, starts.options().dtype(wide ? at::kLong : at::kInt));
    const at::Tensor sums = call.empty({entries}, unrounded);
    backend.project_lines(call.job, call.matrix,
                          {LineSink::Mode::kFill, unrounded, sink.scale, sums.data_ptr(),
                           starts.data_ptr<int64_t>(), indices_of(rows)});
    return std::tuple{starts.slice(0, 0, {}, segments).to(rows.scalar_type()).contiguous(), rows,
                      sums};
  });
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> project_to_csr_on_cpu(
    const PatternArguments& pattern, const at::Tensor& values, const MatrixArguments& matrix,
    bool unrounded, bool samples_are_lines, bool samples_first) {
  TORCH_CHECK_VALUE(values.is_cpu(), "the values must be on the CPU");
  const SparseCall call(CpuBackend{}, pattern, values, matrix, samples_are_lines);
  const int64_t samples = samples_are_lines ? pattern.lines : pattern.length;
  const int64_t height = samples_first ? samples : matrix.k;
  const int64_t width = samples_first ? matrix.k : samples;
  const at::Tensor starts = large_result({height + 1}, values.options().dtype(at::kLong));
  at::Tensor scratch;
  at::Tensor positions;
  at::Tensor sums;
  const auto reserve = [&](size_t bytes) {
    scratch = large_result({static_cast<int64_t>(bytes)}, starts.options().dtype(at::kByte));
    return scratch.data_ptr();
  };
  const auto allocate = [&](int64_t entries) {
    const bool wide = call.pattern.minor.wide || std::max(entries, width) > INT32_MAX;
    positions = large_result({entries}, starts.options().dtype(wide ? at::kLong : at::kInt));
    sums = call.empty({entries}, unrounded);
    return cpu::CsrEntries{indices_of(positions), sums.data_ptr(), dtype_of(sums)};
  };
  run_checked(CpuBackend{}, call.pattern, [&] {
    CpuBackend::project_to_csr(call.job, call.matrix,
                               {samples_are_lines, samples_first, height, width,
                                starts.data_ptr<int64_t>(), reserve, allocate});
  });
  return {starts.to(positions.scalar_type()), positions, sums};
}

at::Tensor scatter_entries(const PatternArguments& pattern, const at::Tensor& values,
                           const MatrixArguments& matrix, bool samples_are_lines,
                           bool samples_first, bool check) {
  return with_backend(values, [&](auto backend) {
    const SparseCall call(backend, pattern, values, matrix, samples_are_lines);
    const int64_t samples = samples_are_lines ? call.pattern.lines : call.pattern.length;
    const int64_t k = call.job.k;
    at::Tensor sums = large_result({samples_first ? samples : k, samples_first ? k : samples},
                                   values.options().dtype(at::kDouble));
    const ScatterSink sink{samples_are_lines, samples_first ? k : 1, samples_first ? 1 : samples,
                           sums.data_ptr<double>()};
    const auto scatter = [&] {
      sums.zero_();
      backend.scatter_entries(call.job, call.matrix, sink);
    };
    check ? run_checked(backend, call.pattern, scatter) : scatter();
    return sums;
  });
}

at::Tensor sample_product(const PatternArguments& pattern, const at::Tensor& a, const at::Tensor& b,
                          bool check) {
  return with_backend(a, [&](auto backend) {
    const HeldPattern held(pattern, a);
    return sample_with(backend, held, a, b, [&](const auto& work) {
      check ? run_checked(backend, held, work) : work();
    });
  });
}

at::Tensor sample_to_csr(const PatternArguments& pattern, const at::Tensor& a,
                         const at::Tensor& b) {
  return with_backend(a, [&](auto backend) {
    TORCH_CHECK_VALUE(pattern.compressed && a.dim() == 2, "the result must be one CSR matrix");
    const HeldPattern held(pattern, a);
    const at::Tensor starts = at::empty({held.lines + 1}, held.held_major.options());
    const at::Tensor columns = at::empty({held.entries}, held.held_minor.options());
    const at::Tensor values = sample_with(backend, held, a, b, [&](const auto& work) {
      run_checked(backend, held, work, {indices_of(starts), indices_of(columns)});
    });
    return csr_tensor(starts, columns, values, {held.lines, held.length});
  });
}

at::Tensor csr_tensor(const at::Tensor& starts, const at::Tensor& columns, const at::Tensor& values,
                      const std::vector<int64_t>& shape) {
  return at::_sparse_csr_tensor_unsafe(starts, columns, values, shape,
                                       values.options().layout(at::kSparseCsr));
}

}  // namespace sjlt::bindings
