// Writes the archives of post-hoc models in the background.

#ifndef EMA_SERVER_STORAGE_ARCHIVE_ARCHIVER_H_
#define EMA_SERVER_STORAGE_ARCHIVE_ARCHIVER_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "server/core/model/registry.h"
#include "server/storage/archive/model_archive.h"
#include "server/storage/files/by_name.h"

namespace ema {

// Thread-safe. A push never waits for the disk: if that falls too far behind, entries are missed.
class Archiver {
 public:
  // Both outlive it.
  Archiver(Registry& registry, StateFolder& state) : registry_(registry), state_(state) {}
  // Writes what is waiting.
  ~Archiver();

  std::shared_ptr<ModelArchive> Of(const std::string& name);
  ByName<ModelArchive>& archives() { return archives_; }
  const ByName<ModelArchive>& archives() const { return archives_; }

  // Call it after each push that was applied, before the answer. Returns warnings for the trainer.
  std::vector<std::string> AfterPush(const std::string& name, Model& model);

  // For a name that has a trainer again, whose run may go on with the entries.
  void Unshelve(const std::string& name);

  // Returns once the name's entries that were due have been written, or have failed.
  void Flush(const std::string& name);

 private:
  struct Waiting {
    std::shared_ptr<ModelArchive> archive;
    ModelArchive::Job job;
  };

  bool HasRoom(const std::shared_ptr<ModelArchive>& archive) const;
  // Returns whether there was a job.
  bool DoFirst();

  Registry& registry_;
  StateFolder& state_;
  ByName<ModelArchive> archives_;
  mutable Mutex mutex_;
  CondVar job_done_;
  std::deque<Waiting> queue_ ABSL_GUARDED_BY(mutex_);  // A job stays first until it is done.
  int64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t jobs_done_ ABSL_GUARDED_BY(mutex_) = 0;
  Chore writer_{{}, [this](bool /*requested*/) { return DoFirst(); }};
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_ARCHIVE_ARCHIVER_H_
