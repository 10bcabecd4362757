// The names in a file that was saved from a model inside torch.compile or DistributedDataParallel.
// A file shows no types, so there a wrapper is known by its attribute's name.

#ifndef EMA_COMMON_TENSOR_WRAPPED_NAMES_H_
#define EMA_COMMON_TENSOR_WRAPPED_NAMES_H_

#include <string>
#include <vector>

namespace ema {

// Without the parts that may be a wrapper's. A model may have a `module` of its own, so this only
// serves to compare names.
std::string BareName(const std::string& name);

// `saved` without torch.compile's parts, or as it is if two names would then be the same.
std::vector<std::string> UncompiledNames(const std::vector<std::string>& saved);

// For each of `saved`, the one of `own` that it stands for. A name stays as it is if there is none
// or several, and all do if two would stand for the same.
std::vector<std::string> NamesInModel(const std::vector<std::string>& saved,
                                      const std::vector<std::string>& own);

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_WRAPPED_NAMES_H_
