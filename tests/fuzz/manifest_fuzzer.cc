// A checkpoint's manifest. tests/server/storage/format-1 has one to start from.

#include <cstdint>
#include <cstdlib>
#include <string>

#include "common/protocol/layout.h"
#include "server/storage/files/manifest.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::string_view text(reinterpret_cast<const char*>(data), size);
  ema::ParseManifest(text).IgnoreError();

  // No mutation keeps the checksum right, so the rest is reached with a new one.
  const auto manifest =
      ema::ParseManifest(ema::SealManifest(text.substr(0, text.rfind(",\n \"checksum\""))));
  if (!manifest.ok()) return 0;
  const ema::Layout layout(manifest->run.manifest, manifest->run.shadow);
  if (layout.track_bytes < 0 || manifest->bytes() <= 0 || manifest->step() < 0) std::abort();

  // What is accepted can be written, and reads back the same.
  const std::string written = ema::ManifestText(*manifest).value();
  if (ema::ManifestText(ema::ParseManifest(written).value()).value() != written) std::abort();
  return 0;
}
