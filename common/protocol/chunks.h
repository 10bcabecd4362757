// Cutting a list of tensors into equal shares of work.

#ifndef EMA_COMMON_PROTOCOL_CHUNKS_H_
#define EMA_COMMON_PROTOCOL_CHUNKS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ema {

// A range of one tensor's elements.
struct Slice {
  size_t tensor;
  int64_t first;
  int64_t count;
};

// Large tensors are cut and small ones are grouped, so that a chunk costs about the same whatever
// the model's shapes. Cuts fall on multiples of `chunk_elements`, which keeps them aligned.
class Chunks {
 public:
  explicit Chunks(int64_t chunk_elements) : chunk_elements_(chunk_elements) {}

  void Add(size_t tensor, int64_t elements) {
    for (int64_t first = 0; first < elements; first += chunk_elements_) {
      if (starts_.empty() || filled_ >= chunk_elements_) {
        starts_.push_back(slices_.size());
        filled_ = 0;
      }
      slices_.push_back({tensor, first, std::min(chunk_elements_, elements - first)});
      filled_ += slices_.back().count;
    }
  }

  size_t size() const { return starts_.size(); }

  std::span<const Slice> operator[](size_t chunk) const {
    const size_t end = chunk + 1 < starts_.size() ? starts_[chunk + 1] : slices_.size();
    return std::span(slices_).subspan(starts_[chunk], end - starts_[chunk]);
  }

 private:
  int64_t chunk_elements_;
  int64_t filled_ = 0;
  std::vector<Slice> slices_;
  std::vector<size_t> starts_;
};

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_CHUNKS_H_
