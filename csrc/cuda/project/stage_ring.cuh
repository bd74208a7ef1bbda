// Feeds the staged projection: a ring of shared-memory buffers that asynchronous copies fill, and
// for each buffer the tables that say what to copy and where each row finds its element.
//
// A step is one buffer's worth of tiles. With three stages, a block's steps overlap like this:
//
//               step 0       step 1       step 2       step 3
//   buffer 0    sum 0        copy 3  - - - - - - ->    sum 3
//   buffer 1    copy 1 ->    sum 1        copy 4  - - - - - - ->
//   buffer 2    copy 2  - - - - - - ->    sum 2        copy 5  - ->
//
// enter(n) waits until all threads have left step n - 1, starts a copy into the buffer that this
// frees, and then waits for the data of step n. Shared memory has this layout, with sizes from the
// plan's Staging:
//
//   | buffer 0 | buffer 1 | buffer 2 | table 0 | table 1 | ... | a barrier for each buffer |
//   0                                tables_offset()                            shared_bytes
//
//   a buffer:   | sample 0 | sample 1 | ...                        sample_pitch apart
//   a sample:   | kZeroBytes | tile 0 | tile 1 | ...               tile_pitch apart
//   a table:    | a Route for each tile and band | the Spans to copy |
//
// Every element sits at its global address modulo 16, so any view moves in aligned 16-byte copies.
#pragma once

#include "cuda/common/basics.cuh"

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

static_assert(sizeof(Route) == kRingEntryBytes && sizeof(Span) == kRingEntryBytes);

// The rows that a thread owns: `row`, `row + row_step` and so on, counted from `first`.
struct Owner {
  int team;
  int slot;  // the band, counted within the block
  int lane;
  int band;
  int first;  // the block's first row within the band
  int row;
  bool active;

  __device__ Owner(const Job& job, const ProjectStagedPlan& plan, int part, int rows_per_thread) {
    team = threadIdx.x;
    lane = peel(team, plan.lanes);
    slot = peel(team, plan.staging.bands);
    first = peel(part, plan.staging.windows) * plan.lanes * rows_per_thread;
    band = part * plan.staging.bands + slot;
    row = plan.staging.row_step == kWarp ? lane / kWarp * kWarp * rows_per_thread + lane % kWarp
                                         : lane;
    active = team < plan.staging.teams && band < job.c;
  }
};

// The buffer of a block's last step, and its barrier's phase. The ring of a list's next piece goes
// on from there.
struct RingPosition {
  int buffer = -1;
  uint32_t phase = 1;
};

// Step n of a block uses buffer n mod stages. Step n of a ring uses table n mod tables.
template <class T, int kPack, int kSamples, class Seeded>
class StageRing {
 public:
  static constexpr int kBytes = sizeof(T) * kPack;

  // Starts the first copies.
  __device__ StageRing(const Job& job, const ProjectStagedPlan& plan, const Seeded& matrix,
                       const Slice& slice, const Owner& owner, const TileRange& tiles,
                       RingPosition position)
      : job_(job),
        plan_(plan),
        layout_(plan.staging),
        matrix_(matrix),
        owner_(owner),
        buffer_(position.buffer),
        phase_(position.phase) {
    first_tile_ = tiles.first;
    steps_ = ceil_div(tiles.count, layout_.tiles());

    // Neighbouring threads must copy neighbouring bytes of global memory.
    const int sample = kPack > 1 ? threadIdx.x % kSamples : threadIdx.x / copiers();
    copier_ = kPack > 1 ? threadIdx.x / kSamples : threadIdx.x % copiers();
    const int samples = min(int64_t{kSamples}, (job.samples - slice.sample) / kPack);
    const T* first = job.in.at<T>(slice.group, slice.sample);
    origin_ = zero() + kZeroBytes + reinterpret_cast<uintptr_t>(first) % 16;
    source_ = sample < samples ? first + sample * kPack * job.in.sample_stride : nullptr;
    sample_offset_ = sample * layout_.sample_pitch;
    first_route_ = owner.active ? owner.team * layout_.run * layout_.bands + owner.slot : 0;
    const uint32_t band_bytes = static_cast<uint32_t>(matrix.height(owner.band)) * kBytes;
    wrap_ = layout_.windows > 1 ? layout_.tile_pitch - kWindowSlack + band_bytes % 16 : band_bytes;

    if (copier_ == 0) *shared_at<Pack<T, kPack>>(zero() + sample_offset_) = {};
    if constexpr (kBulk) {
      if (buffer_ < 0 && threadIdx.x < layout_.stages) {
        init_copy_barrier(barrier(threadIdx.x), samples * layout_.spans());
      }
    }
    write_tables(0, layout_.stages, 0);
    __syncthreads();
    for (int step = 0; step < layout_.stages - 1; ++step) {
      start_copies(step, step, wrapped(buffer_ + 1 + step, layout_.stages));
    }
  }

  __device__ int steps() const { return steps_; }
  __device__ uint32_t wrap() const { return wrap_; }
  // What a row reads in a tile that has no element for it.
  __device__ static uint32_t zero() { return shared_address(); }
  __device__ uint64_t tile(int step) const { return first_tile_ + int64_t{step} * layout_.tiles(); }

  // Refills the buffer that all threads have just left, and waits for the one of `step`.
  __device__ void enter(int step) {
    if constexpr (!kBulk) wait_for_copies(layout_.stages - 2);
    __syncthreads();
    buffer_ = wrapped(buffer_ + 1, layout_.stages);
    table_ = wrapped(table_ + 1, layout_.tables());
    if (buffer_ == 0) phase_ ^= 1;
    if (!copies_late()) refill(step);
    if ((step & (layout_.round - 1)) == 0) {
      write_tables(step + layout_.stages, layout_.round, table_ + layout_.stages);
    }
    if constexpr (kBulk) wait_for_bulk_copies(barrier(buffer_), phase_);
  }

  __device__ void leave(int step) const {
    if (copies_late()) refill(step);
  }

  // Lets another ring take over the shared memory.
  __device__ RingPosition close() const {
    if constexpr (kBulk) fence_before_bulk_copies();
    __syncthreads();
    return {buffer_, phase_};
  }

  // The route of the thread's band in a tile of its team's run. Idle threads follow thread 0, since
  // a loop that all threads take can use the uniform registers.
  __device__ Route route(int place) const {
    Route route = routes(table_)[first_route_ + place * layout_.bands];
    route.base += buffer_ * layout_.buffer_bytes;
    return route;
  }

 private:
  // Packs lie apart in global memory, and the copy engine is slow on pieces so small.
  static constexpr bool kBulk = kIsHopperOrLater && kPack == 1;

  __device__ static int wrapped(int index, int size) {
    return index >= size ? index - size : index;
  }
  __device__ static int copiers() { return blockDim.x / kSamples; }
  __device__ uint32_t barrier(int buffer) const {
    return shared_address() + plan_.shared_bytes - kBarrierBytes * (buffer + 1);
  }

  // Issuing small copies stalls a warp, so half of the warps sum while the others issue.
  __device__ bool copies_late() const {
    return !kBulk && layout_.stages > 2 && threadIdx.x / (kWarp * kSchedulersPerSm) % 2 == 1;
  }

  __device__ void refill(int step) const {
    const int ahead = layout_.stages - 1;
    start_copies(step + ahead, wrapped(table_ + ahead, layout_.tables()),
                 wrapped(buffer_ + ahead, layout_.stages));
  }

  // Writes the tables of `count` steps. Addresses in them are those of the first buffer.
  __device__ void write_tables(int first_step, int count, int first_table) const {
    // Lanes take the tiles of a run side by side, and any that are left over take further steps.
    const int run_bits = __ffs(layout_.run) - 1;
    const int side_by_side = max(1, plan_.lanes >> run_bits);
    if (!owner_.active || owner_.lane >> run_bits >= side_by_side) return;
#pragma unroll 1
    for (int ahead = owner_.lane >> run_bits; ahead < min(count, steps_ - first_step);
         ahead += side_by_side) {
      write_table(tile(first_step + ahead), wrapped(first_table + ahead, layout_.tables()));
    }
  }

  __device__ void write_table(uint64_t first_tile, int table) const {
    const int64_t first = matrix_.first_column(first_tile);
    const int64_t column = max(first, int64_t{0});
    const int count = min(first + layout_.tiles() * int64_t{matrix_.width}, job_.d) - column;
    const bool whole_tiles = layout_.windows == 1 && count == layout_.tiles() * matrix_.width;
    const int target = origin_ + phase(column);
    const int first_place = owner_.team * layout_.run;
    int place = first_place + (owner_.lane & (layout_.run - 1));
    if (layout_.windows == 1 && place == 0 && owner_.slot == 0) {
      spans(table)[0] = {column, target, count};
    }
    Route* own = routes(table) + owner_.slot;
#pragma unroll 1
    for (; place < first_place + layout_.run; place += plan_.lanes) {
      Route& route = own[place * layout_.bands];
      if (whole_tiles) {  // nearly always, and with a small k this is much of the work
        route = {target + place * layout_.tile_pitch,
                 matrix_.shift(first_tile + place, owner_.band) * kBytes,
                 static_cast<uint32_t>(layout_.tile_pitch)};
        continue;
      }
      const Landing landing = matrix_.landing(first_tile + place, owner_.band);
      if (layout_.windows > 1) {
        route = window(landing, origin_ + place * layout_.tile_pitch, spans(table) + 2 * place);
      } else {
        route = {target + static_cast<int>(landing.column - column) * kBytes,
                 landing.start * kBytes, static_cast<uint32_t>(landing.count) * kBytes};
      }
    }
  }

  __device__ void start_copies(int step, int table, int buffer) const {
    if (source_ != nullptr && step < steps_) {
#pragma unroll 1
      for (int i = kBulk ? copier_ : 0; i < layout_.spans(); i += kBulk ? copiers() : 1) {
        copy(spans(table)[i], buffer);
      }
    }
    if constexpr (!kBulk) end_copy_batch();
  }

  __device__ void copy(const Span span, int buffer) const {
    const auto* source = reinterpret_cast<const char*>(source_ + span.column * job_.in.stride);
    const int lead = kPack > 1 || span.count == 0 ? 0 : reinterpret_cast<uintptr_t>(source) % 16;
    const uint32_t target = buffer * layout_.buffer_bytes + sample_offset_ + span.target - lead;
    int bytes = round_up(lead + span.count * kBytes, 16);
    source -= lead;
    // Rounding up only ever reads other elements, except at the very end of the tensor.
    const auto* end = static_cast<const char*>(job_.in_end);
    if (kPack == 1 && bytes > 0 && source + bytes > end) {
      bytes -= 16;
      for (int i = bytes; (kBulk || copier_ == 0) && source + i < end; ++i) {
        *shared_at<char>(target + i) = source[i];
      }
    }
    if constexpr (kBulk) {
      start_bulk_copy(target, source, bytes, barrier(buffer));
    } else {
      const int64_t step = kPack > 1 ? job_.in.stride * int64_t{sizeof(T)} : 16;
      source += copier_ * step;
#pragma unroll 1
      for (int i = 16 * copier_; i < bytes; i += 16 * copiers(), source += copiers() * step) {
        start_copy(target + i, source);
      }
    }
  }

  __device__ static int phase(int64_t column) {
    return static_cast<int>(column % 16) * kBytes % 16;
  }

  __device__ Route* routes(int table) const {
    return reinterpret_cast<Route*>(shared_memory() + layout_.tables_offset() +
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
  const ProjectStagedPlan& plan_;
  const Staging& layout_;
  const Seeded& matrix_;
  const Owner& owner_;
  const T* source_;  // the sample that this thread helps to copy
  int sample_offset_;
  int copier_;
  int origin_;  // the shared address of the first sample's column 0, were it in the first buffer
  int first_route_;
  uint32_t wrap_;
  uint64_t first_tile_;
  int steps_;
  int buffer_;
  uint32_t phase_;
  int table_ = -1;
};

}  // namespace sjlt::cuda
