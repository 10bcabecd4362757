// An average that came from a file. A file does not say which tensors are tied, frozen or buffers,
// nor in what order and precision the trainer has them. So an imported model stores every tensor
// once, as it came, and the first trainer that resumes it settles the rest.

#ifndef EMA_SERVER_CORE_INTAKE_IMPORTED_H_
#define EMA_SERVER_CORE_INTAKE_IMPORTED_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/intake/upload.h"

namespace ema {

// A mismatch error that names the first few differences, unless `import` has the names, shapes and
// kinds of dtype of `model`, and its one track, so that nothing is lost but values. One
// name is enough for a tied tensor, and none for an ignored one.
absl::Status CheckImportFits(const Registration& import, const Registration& model);

// What a user should know about the values of an imported version.
std::vector<std::string> WarningsAbout(const Version& imported);

// The values of `imported`, in the layout that `trainer` asks for and ready for its pushes.
absl::StatusOr<Version> FitToTrainer(const Placement& placement, const Version& imported,
                                     const Registration& trainer);

}  // namespace ema

#endif  // EMA_SERVER_CORE_INTAKE_IMPORTED_H_
