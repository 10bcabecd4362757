#include "common/tensor/wrapped_names.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace ema {
namespace {

using Names = std::vector<std::string>;

constexpr absl::string_view kCompiled = "_orig_mod";
constexpr absl::string_view kReplicated = "module";

// The last part is the tensor's own, whatever it is called.
std::string Without(absl::string_view wrapper, const std::string& name) {
  std::vector<absl::string_view> parts = absl::StrSplit(name, '.');
  parts.erase(std::remove(parts.begin(), parts.end() - 1, wrapper), parts.end() - 1);
  return absl::StrJoin(parts, ".");
}

Names IfDistinct(Names renamed, const Names& saved) {
  if (std::set(renamed.begin(), renamed.end()).size() < renamed.size()) return saved;
  return renamed;
}

}  // namespace

std::string BareName(const std::string& name) {
  return Without(kReplicated, Without(kCompiled, name));
}

Names UncompiledNames(const Names& saved) {
  Names names = saved;
  for (std::string& name : names) name = Without(kCompiled, name);
  return IfDistinct(std::move(names), saved);
}

Names NamesInModel(const Names& saved, const Names& own) {
  std::unordered_map<std::string, Names> by_bare_name;
  for (const std::string& name : own) by_bare_name[BareName(name)].push_back(name);
  Names names = saved;
  for (std::string& name : names) {
    Names alike = by_bare_name[BareName(name)];
    // Where the model has a `module` of its own, that tells its tensors apart.
    if (alike.size() > 1) {
      std::erase_if(alike, [&](const std::string& one) {
        return Without(kCompiled, one) != Without(kCompiled, name);
      });
    }
    if (alike.size() == 1) name = alike[0];
  }
  return IfDistinct(std::move(names), saved);
}

}  // namespace ema
