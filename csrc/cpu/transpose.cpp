// The seeded transpose: each piece of a tile is the signed sum of c stretches of y.
#include "cpu/layout.h"

namespace sjlt::cpu {
namespace {

constexpr int64_t kSumsPerPiece = 2048;

template <class Isa, class T>
class TransposeTask : SeededTask {
 public:
  explicit TransposeTask(const SeededTask& task) : SeededTask(task), signs_(job_.k) {}

  void run() {
    const uint64_t end = matrix_.tile_of(0) + task_.end;
    for (uint64_t tile = matrix_.tile_of(0) + task_.begin, word_end = 0; tile < end;
         tile = word_end) {
      word_end = std::min<uint64_t>(end, round_up(tile + 1, kTilesPerSignWord));
      for (int32_t row = 0; row < job_.k; ++row) signs_[row] = matrix_.sign_word(tile, row);
      for (int64_t turn = 0; turn < layout_.turns(task_); ++turn) {
        for (uint64_t next = tile; next < word_end; ++next) write_tile(task_.sample + turn, next);
      }
    }
  }

 private:
  void write_tile(int64_t sample, uint64_t tile) {
    const Landing whole = matrix_.landing(tile, 0);
    const int64_t piece = kSumsPerPiece / lanes_;
    for (int64_t first = 0; first < whole.count; first += piece) {
      const int64_t count = std::min(piece, whole.count - first);
      std::fill_n(sums_.begin(), count * lanes_, 0);
      for (int32_t band = 0; band < job_.c; ++band) add_band(sample, tile, band, first, count);
      Panel<Sum<T>>{sums_.data(), lanes_, count, 1, lanes_}.write(
          job_.out.at<T>(task_.group, sample, whole.column + first), job_.out, job_.scale());
    }
  }

  void add_band(int64_t sample, uint64_t tile, int32_t band, int64_t first, int64_t count) {
    const int32_t height = matrix_.height(band);
    int64_t start = SeededMatrix::rotate(first, matrix_.landing(tile, band).start, height);
    for (int64_t done = 0; done < count; start = 0) {
      const int64_t length = std::min(count - done, height - start);
      const int64_t row = matrix_.first_row(band) + start;
      const std::array stretch{Stretch<T>{job_.in.at<T>(task_.group, sample, row), job_.in.stride,
                                          SeededMatrix::sign_shift(tile)}};
      Prefetch<T> none;
      layout_.add<Isa>(&sums_[done * lanes_], &signs_[row], stretch, length, lanes_, none);
      done += length;
    }
  }

  std::vector<uint32_t> signs_;
  std::array<Sum<T>, kSumsPerPiece> sums_{};
};

}  // namespace

void transpose(const Job& job, const Seed& seed, const Threads& threads) {
  const SeededMatrix matrix({job.d, job.k, job.c, seed.offset}, seed);
  const Layout layout(job);
  Tasks tasks{job, layout.block,
              static_cast<int64_t>(matrix.tile_of(job.d - 1) + 1 - matrix.tile_of(0))};
  tasks.split(int64_t{4} * threads.count, 1);
  with_dtype(job.dtype, [&](auto element) {
    tasks.run(threads, [&](const Task& task) {
      with_simd([&](auto isa) {
        TransposeTask<decltype(isa), decltype(element)>({job, matrix, layout, task}).run();
      });
    });
  });
}

}  // namespace sjlt::cpu
