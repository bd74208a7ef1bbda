// Feeds the staged projection: a ring of shared-memory buffers that asynchronous copies fill, and
// for each buffer the tables that say what to copy and where each row finds its element.
//
// Every element sits at its global address modulo 16, so any view moves in aligned 16-byte copies.
#pragma once

#include "cuda/common.cuh"

namespace sjlt::cuda {

// For one tile and band, in bytes. The block's row at distance r from its first looks at
// t = r - cut, plus the ring's wrap if that is negative. Its element is at base + t if t < end.
struct alignas(16) Route {
  int base;
  int cut;
  uint32_t end;
};

// `count` columns from `column` on go to the shared address `target`, for the first sample.
struct alignas(16) Span {
  int64_t column;
  int target;
  int count;
};

// The rows that a thread owns: `lane`, `lane + plan.lanes` and so on, counted from `first`.
struct Owner {
  int team;
  int slot;  // the band, counted within the block
  int lane;
  int band;
  int first;  // the block's first row within the band
  bool active;

  __device__ Owner(const Job& job, const Plan& plan, int part, int rows_per_thread) {
    team = threadIdx.x;
    lane = peel(team, plan.lanes);
    slot = peel(team, plan.staging.bands);
    first = peel(part, plan.staging.windows) * plan.lanes * rows_per_thread;
    band = part * plan.staging.bands + slot;
    active = team < plan.staging.teams && band < job.c;
  }
};

template <class T, int kPack, int kSamples>
class StageRing {
 public:
  static constexpr int kBytes = sizeof(T) * kPack;

  __device__ StageRing(const Job& job, const Plan& plan, const SeededMatrix& matrix,
                       const Slice& slice, const Owner& owner)
      : job_(job), plan_(plan), layout_(plan.staging), matrix_(matrix), owner_(owner) {
    // Neighbouring threads must copy neighbouring bytes of global memory.
    copiers_ = blockDim.x / kSamples;
    const int sample = kPack > 1 ? threadIdx.x % kSamples : threadIdx.x / copiers_;
    copier_ = kPack > 1 ? threadIdx.x / kSamples : threadIdx.x % copiers_;
    const T* first = job.in.at<T>(slice.group, slice.sample);
    misalignment_ = reinterpret_cast<uintptr_t>(first) % 16;
    source_ = first + sample * kPack * job.in.sample_stride;
    if (slice.sample + sample * kPack >= job.samples) source_ = nullptr;
    first_route_ = owner.active ? owner.team * layout_.run * layout_.bands + owner.slot : 0;
    sample_offset_ = sample * layout_.sample_pitch;

    const uint32_t band_bytes = static_cast<uint32_t>(matrix.height(owner.band)) * kBytes;
    wrap_ = layout_.windows > 1 ? layout_.tile_pitch - kWindowSlack + band_bytes % 16 : band_bytes;
  }

  __device__ uint32_t wrap() const { return wrap_; }

  // The routes of the thread's band in its team's run, `bands` apart. Idle threads follow thread
  // 0, since a loop that all threads take can use the uniform registers.
  __device__ Route* own_routes(int table) const { return routes(table) + first_route_; }

  // Writes the table for the stage that starts at `tile` and will be copied to `buffer`.
  __device__ void prepare(uint64_t tile, int table, int buffer) const {
    if (!owner_.active || owner_.lane >= layout_.run) return;
    const int origin = shared_address() + buffer * layout_.buffer_bytes + misalignment_;
    const int64_t column = clamp(matrix_.first_column(tile), 0, job_.d);
    const int target = origin + phase(column);
    if (layout_.windows == 1 && threadIdx.x == 0) {
      const int64_t end = clamp(matrix_.first_column(tile + layout_.tiles()), 0, job_.d);
      spans(table)[0] = {column, target, static_cast<int>(end - column)};
    }
    for (int i = owner_.lane; i < layout_.run; i += plan_.lanes) {
      const int place = owner_.team * layout_.run + i;
      const Landing landing = matrix_.landing(tile + place, owner_.band);
      if (layout_.windows == 1) {
        own_routes(table)[i * layout_.bands] = {target + static_cast<int>(landing.column - column) * kBytes,
                           landing.start * kBytes, static_cast<uint32_t>(landing.count) * kBytes};
      } else {
        own_routes(table)[i * layout_.bands] =
            window(landing, origin + place * layout_.tile_pitch, spans(table) + 2 * place);
      }
    }
  }

  __device__ void start_copies(int table) const {
    if (source_ == nullptr) return;
    const int64_t source_step = kPack > 1 ? job_.in.stride * sizeof(T) : 16;
    for (int i = 0; i < layout_.spans(); ++i) {
      const Span span = spans(table)[i];
      if (span.count == 0) continue;
      const auto* source = reinterpret_cast<const char*>(source_ + span.column * job_.in.stride);
      const int lead = reinterpret_cast<uintptr_t>(source) % 16;
      uint32_t target = sample_offset_ + span.target - lead + 16 * copier_;
      source += copier_ * source_step - lead;
      int left = lead + span.count * kBytes - 16 * copier_;
#pragma unroll 1
      for (; left >= 16; left -= 16 * copiers_) {
        start_copy(target, source, 16);
        target += 16 * copiers_;
        source += source_step * copiers_;
      }
      if (left > 0) start_copy(target, source, left);
    }
  }

 private:
  __device__ static int phase(int64_t column) { return static_cast<int>(column % 16) * kBytes % 16; }

  __device__ Route* routes(int table) const {
    return reinterpret_cast<Route*>(shared_memory() + layout_.buffers * layout_.buffer_bytes +
                                    table * layout_.table_bytes());
  }
  __device__ Span* spans(int table) const {
    return reinterpret_cast<Span*>(routes(table) + layout_.routes());
  }

  // A window of rows needs one stretch of a tile, or the tile's two ends. The ends are stored in
  // order with the middle left out, so they look like a short tile.
  __device__ Route window(const Landing& landing, int origin, Span* spans) const {
    const int height = matrix_.height(owner_.band);
    const int rows = max(0, min(plan_.lanes * plan_.variant.items, height - owner_.first));
    const int ahead = landing.start - owner_.first;
    const int cut = ahead > 0 && ahead < rows ? ahead : 0;
    const int skipped = cut > 0 ? 0 : (ahead > 0 ? height - ahead : -ahead);
    const int base = origin + phase(landing.column + skipped);
    const int low = max(0, min(landing.count - skipped, rows - cut));
    const int high = max(0, min(landing.count - (height - cut), cut));
    const int high_offset = wrap_ - cut * kBytes;
    spans[0] = {landing.column + skipped, base, low};
    spans[1] = {landing.column + height - cut, base + high_offset, high};
    const uint32_t end = high > 0 ? high_offset + high * kBytes : low * kBytes;
    return {base, cut * kBytes, end};
  }

  const Job& job_;
  const Plan& plan_;
  const Staging& layout_;
  const SeededMatrix& matrix_;
  const Owner& owner_;
  const T* source_;  // the sample that this thread helps to copy
  int sample_offset_;
  int copier_;
  int copiers_;
  int misalignment_;
  int first_route_;
  uint32_t wrap_;
};

}  // namespace sjlt::cuda
