// The seeded projection: a gather of a few tiles at a time into sums that stay in the cache.
#include <optional>
#include <utility>

#include "cpu/layout.h"
#include "cpu/list_reader.h"
#include "cpu/staging.h"

namespace sjlt::cpu {
namespace {

// Tiles that are added in registers before the sums are touched.
constexpr int kFusedTiles = 4;
// Sums restart after so many tiles, since a float that has grown large drops small terms.
constexpr int64_t kTilesPerFlush = 1024;
// Copying a tile pays up to this width for each band that uses the copy, and for up to four bands.
constexpr int32_t kNarrowWidthPerBand = 128;
// Bands this narrow cost more to set up than to add, so many samples share that work.
constexpr int32_t kMaxStagedWidth = 32;
constexpr int64_t kMinStagedSamples = 16;
// Fetching more than this ahead would evict tiles that later bands still need.
constexpr int64_t kMaxPrefetchBytes = 512 << 10;
constexpr int64_t kMaxSumsPerTask = 1 << 19;

// Stands in for a tile at the rows that it does not reach.
template <class T>
constexpr std::array<T, Layout::kMaxLanes> kZeros{};

// Cutting narrow bands into pieces would cost more than adding them.
bool is_narrow(const Tiling& tiling) {
  return tiling.width <= kNarrowWidthPerBand * std::min(tiling.c, 4);
}

// A task adds kSamples samples at once, which must be rows of one tensor, in wide bands. At 0, it
// takes any input. That is slower, as the choices use up registers that the inner loop needs.
template <class Isa, class T, int kSamples>
class ProjectTask : SeededTask {
 public:
  ProjectTask(const SeededTask& task, const std::vector<ListPiece>& pieces)
      : SeededTask(task), signs_(task_.rows), sums_(task_.rows * task_.samples) {
    if (!pieces.empty()) list_.emplace(pieces, kFusedTiles);
    if (layout_.staged) staged_.resize(kFusedTiles * lanes_ * matrix_.width);
    if (is_narrow(matrix_) && !layout_.across && task_.rows == job_.k) {
      doubled_.resize(size_t{2} * kFusedTiles * matrix_.height(0));
    }
  }

  void run(uint64_t first_tile, const Sink<T>& sink) {
    std::vector<Sum<T>> totals;
    for (int64_t done = task_.begin; done < task_.end; done += kTilesPerSignWord) {
      if (done > task_.begin && (done - task_.begin) % kTilesPerFlush == 0) {
        totals.resize(sums_.size());
        move_into(totals, sums_);
      }
      add_word(first_tile + done, std::min<int64_t>(kTilesPerSignWord, task_.end - done));
    }
    move_into(sums_, totals);
    sink.store(task_, Panel<Sum<T>>{sums_.data(), task_.samples, task_.rows,
                                    layout_.across ? 1 : task_.rows, lanes_});
  }

 private:
  static constexpr bool kAnyInput = kSamples == 0;
  static constexpr int kTurns = std::max(kSamples, 1);

  static void move_into(std::vector<Sum<T>>& target, std::vector<Sum<T>>& source) {
    for (size_t i = 0; i < source.size(); ++i) target[i] += std::exchange(source[i], 0);
  }

  void add_word(uint64_t tile, int64_t tiles) {
    for (int32_t i = 0; i < task_.rows; ++i)
      signs_[i] = matrix_.sign_word(tile, task_.first_row + i);
    const int32_t first_band = matrix_.band_of(task_.first_row);
    const int32_t last_band = matrix_.band_of(task_.first_row + task_.rows - 1);
    for (int64_t turn = 0; turn < layout_.turns(task_); turn += kTurns) {
      for (int64_t i = 0; i < tiles; i += kFusedTiles) {
        if (matrix_.first_column(tile + i + kFusedTiles) <= 0) continue;
        if (kAnyInput && !doubled_.empty()) {
          add_narrow_tiles(turn, tile + i);
          continue;
        }
        if (kAnyInput && layout_.staged) stage_tiles(tile + i);
        for (int32_t band = first_band; band <= last_band; ++band) add_band(turn, tile + i, band);
      }
    }
  }

  // Each tile is written out twice in a row, where every rotation of it is one stretch.
  void add_narrow_tiles(int64_t turn, uint64_t tile) {
    for (int32_t band = 0; band < job_.c; ++band) {
      const int64_t height = matrix_.height(band);
      std::array<Stretch<T>, kFusedTiles> stretches{};
#pragma GCC unroll 4
      for (int n = 0; n < kFusedTiles; ++n) {
        const Landing landing = matrix_.landing(tile + n, band);
        T* copy = &doubled_[2 * height * n];
        if (band == 0 || band == matrix_.taller) write_twice(copy, turn, landing, height);
        stretches[n] = {copy + height - landing.start, 1, SeededMatrix::sign_shift(tile + n)};
      }
      const int64_t row = matrix_.first_row(band);
      Prefetch<T> prefetch = prefetch_for(turn, tile, band);
      layout_.add<Isa>(&sums_[turn * task_.rows + row], &signs_[row], stretches, height, 1,
                       prefetch);
    }
  }

  void stage_tiles(uint64_t tile) {
    staged_column_ = clamp(matrix_.first_column(tile), 0, job_.d);
    const int64_t end = clamp(matrix_.first_column(tile + kFusedTiles), 0, job_.d);
    transpose_into(staged_.data(), input_at(0, staged_column_), job_.in.sample_stride, lanes_,
                   end - staged_column_);
  }

  // May lower `count`, as ListReader::read does.
  Stretch<T> stretch_at(int64_t turn, int64_t column, int64_t& count, int n, uint32_t sign_shift) {
    if (kAnyInput && layout_.staged)
      return {&staged_[(column - staged_column_) * lanes_], lanes_, sign_shift};
    const bool is_list = kAnyInput && list_;
    return {is_list ? list_->read(task_.sample + turn, column, count, n) : input_at(turn, column),
            job_.in.stride, sign_shift, job_.in.sample_stride};
  }

  const T* input_at(int64_t turn, int64_t column) const {
    return job_.in.at<T>(task_.group, task_.sample + turn, column);
  }

  void write_twice(T* copy, int64_t turn, const Landing& landing, int64_t height) {
    if (list_) {
      list_->copy(task_.sample + turn, landing.column, landing.count, copy);
    } else if (const T* source = input_at(turn, landing.column); job_.in.stride == 1) {
      std::copy_n(source, landing.count, copy);
    } else {
      for (int64_t i = 0; i < landing.count; ++i) copy[i] = source[i * job_.in.stride];
    }
    std::fill(copy + landing.count, copy + height, T{});
    std::copy_n(copy, height, copy + height);
  }

  // The bands share out the fetching of the next tiles, which keeps memory busy throughout.
  Prefetch<T> prefetch_for(int64_t turn, uint64_t tile, int32_t band) const {
    const int64_t column = matrix_.first_column(tile + kFusedTiles + band);
    if (task_.rows < job_.k || job_.in.stride != lanes_ || column >= job_.d) return {};
    const int64_t bytes = lanes_ * matrix_.width * kFusedTiles * int64_t{sizeof(T)};
    if (job_.c > 1 && bytes > kMaxPrefetchBytes) return {};
    const T* source =
        kAnyInput && list_ ? list_->in_place(task_.sample + turn, column) : input_at(turn, column);
    if (source == nullptr) return {};
    return {source, lanes_ * job_.c * matrix_.width,
            band < kFusedTiles ? (kFusedTiles - 1 - band) / job_.c + 1 : 0, job_.in.sample_stride};
  }

  // Cuts the band wherever one of the tiles wraps or ends, so each piece reads plain stretches.
  void add_band(int64_t turn, uint64_t tile, int32_t band) {
    std::array<Landing, kFusedTiles> landings{};
    for (int n = 0; n < kFusedTiles; ++n) landings[n] = matrix_.landing(tile + n, band);
    Prefetch<T> prefetch = prefetch_for(turn, tile, band);
    const int64_t height = matrix_.height(band);
    const int64_t origin = matrix_.first_row(band) - task_.first_row;
    const int64_t end = std::min<int64_t>(origin + height, task_.rows);
    for (int64_t row = std::max<int64_t>(origin, 0), count = 0; row < end; row += count) {
      count = end - row;
      std::array<Stretch<T>, kFusedTiles> stretches{};
#pragma GCC unroll 4
      for (int n = 0; n < kFusedTiles; ++n) {
        const Landing& landing = landings[n];
        int64_t position = row - origin - landing.start;
        if (position < 0) position += height;
        const uint32_t sign_shift = SeededMatrix::sign_shift(tile + n);
        if (position < landing.count) {
          const int64_t column = landing.column + position;
          count = std::min(count, landing.count - position);
          stretches[n] = stretch_at(turn, column, count, n, sign_shift);
        } else {
          stretches[n] = {kZeros<T>.data(), layout_.across ? 0 : 1, sign_shift};
          count = std::min({count, height - position, Layout::kMaxLanes});
        }
      }
      layout_.add<Isa, kTurns>(&sums_[(turn * task_.rows + row) * lanes_], &signs_[row], stretches,
                               count, lanes_, prefetch, task_.rows);
    }
  }

  std::vector<uint32_t> signs_;
  std::vector<Sum<T>> sums_;
  std::vector<T> doubled_;
  std::vector<T> staged_;  // [column][lane], from staged_column_ on
  int64_t staged_column_ = 0;
  std::optional<ListReader<T>> list_;
};

Tasks plan_tasks(const Job& job, const Layout& layout, int64_t tiles, int threads) {
  Tasks tasks{job, layout.block, tiles};
  // With one band, sharing out the rows costs nothing. With more, each part reads all the input.
  const int64_t lanes = layout.across ? layout.block : 1;
  const int64_t rows = job.c == 1 ? std::max<int64_t>(8192 / lanes, 1) : job.k;
  tasks.part_rows = std::min(rows, kMaxSumsPerTask / layout.block);
  tasks.split(tasks.most_partial_sums(), kTilesPerSignWord);
  const int64_t more = std::min<int64_t>(threads, tasks.wanted()) / tasks.count();
  if (more > 1) tasks.part_rows = ceil_div(std::min<int64_t>(tasks.part_rows, job.k), more);
  return tasks;
}

}  // namespace

void project(const Job& job, const Seed& seed, const Threads& threads,
             const std::vector<ListPiece>& pieces) {
  const SeededMatrix matrix({job.d, job.k, job.c, seed.offset}, seed);
  const TileRange tiles = matrix.cover(kTilesPerSignWord);
  const Layout layout(job, pieces.empty() && job.in.stride == 1 &&
                               matrix.width <= kMaxStagedWidth && job.samples >= kMinStagedSamples);
  const bool are_wide_rows = pieces.empty() && !layout.across && !is_narrow(matrix);
  const Tasks tasks = plan_tasks(job, layout, tiles.count, threads.count);
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    const Sink<T> sink(job, tasks.splits());
    tasks.run(threads, [&](const Task& task) {
      const auto run = [&](auto samples) {
        with_simd([&](auto isa) {
          using Kernel = ProjectTask<decltype(isa), T, decltype(samples)::value>;
          Kernel({job, matrix, layout, task}, pieces).run(tiles.first, sink);
        });
      };
      if (!are_wide_rows) return run(std::integral_constant<int, 0>{});
      if (task.samples % 2 == 0) return run(std::integral_constant<int, 2>{});
      run(std::integral_constant<int, 1>{});
    });
    sink.finish(threads);
  });
}

}  // namespace sjlt::cpu
