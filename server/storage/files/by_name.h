#ifndef EMA_SERVER_STORAGE_FILES_BY_NAME_H_
#define EMA_SERVER_STORAGE_FILES_BY_NAME_H_

#include <map>
#include <memory>
#include <string>

#include "common/base/mutex.h"

namespace ema {

// What storage knows of each model's name, made on first use. Thread-safe.
template <class T>
class ByName {
 public:
  // If there is none, it keeps what `make` returns.
  std::shared_ptr<T> Get(const std::string& name, auto make) {
    const MutexLock lock(mutex_);
    std::shared_ptr<T>& one = all_[name];
    return one ? one : one = make();
  }

  // Null if there is none.
  std::shared_ptr<T> Find(const std::string& name) const {
    const MutexLock lock(mutex_);
    const auto found = all_.find(name);
    return found == all_.end() ? nullptr : found->second;
  }

  std::map<std::string, std::shared_ptr<T>> All() const {
    const MutexLock lock(mutex_);
    return all_;
  }

  bool empty() const {
    const MutexLock lock(mutex_);
    return all_.empty();
  }

  // Drops it, unless it has users besides the caller's `own` pointers to it.
  void Forget(const std::string& name, int own) {
    const MutexLock lock(mutex_);
    const auto found = all_.find(name);
    if (found != all_.end() && found->second.use_count() == own + 1) all_.erase(found);
  }

 private:
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<T>> all_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_BY_NAME_H_
