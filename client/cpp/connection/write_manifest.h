#ifndef EMA_CLIENT_CPP_CONNECTION_WRITE_MANIFEST_H_
#define EMA_CLIENT_CPP_CONNECTION_WRITE_MANIFEST_H_

#include "client/cpp/connection/channel.h"
#include "common/protocol/byte_stream.h"
#include "common/protocol/wire/wire.h"
#include "ema/v1/service.pb.h"

namespace ema {

// Sends a Register call its manifest, in as many messages as it takes.
inline void WriteManifest(Call& call, const Manifest& manifest) {
  v1::RegisterRequest request;
  size_t bytes = 0;
  for (const TensorSpec& tensor : manifest) {
    bytes += (*request.mutable_manifest()->add_tensors() = ToWire(tensor)).ByteSizeLong();
    if (bytes < kMessageBytes && &tensor != &manifest.back()) continue;
    call.Write(request, false);
    request.Clear();
    bytes = 0;
  }
}

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_WRITE_MANIFEST_H_
