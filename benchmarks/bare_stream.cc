// What gRPC alone can stream: the daemon's own messages, which the receiver throws away.
//
//   bare_stream serve BYTES               prints its address
//   bare_stream push|pull BYTES ADDRESS   for each line of input, streams and prints the seconds
//   bare_stream keep BYTES ADDRESS        as pull, but into new memory

#include <grpcpp/grpcpp.h>

#include <iostream>
#include <string>

#include "common/base/stopwatch.h"
#include "common/os/memfd.h"
#include "common/protocol/byte_stream.h"
#include "ema/v1/service.grpc.pb.h"

namespace ema {
namespace {

template <class Message>
void WriteAll(const std::string& bytes, grpc::internal::WriterInterface<Message>& writer) {
  Message message;
  for (size_t at = 0; at < bytes.size(); at += kMessageBytes) {
    message.mutable_data()->assign(bytes, at, kMessageBytes);
    writer.Write(message);
  }
}

template <class Message>
size_t ReadAll(grpc::internal::ReaderInterface<Message>& reader, const Mapping& kept = {}) {
  size_t bytes = 0;
  for (Message message; reader.Read(&message); bytes += message.data().size()) {
    if (kept.data() == nullptr) continue;
    message.data().copy(reinterpret_cast<char*>(kept.data()) + bytes, kept.size() - bytes);
  }
  return bytes;
}

class Service final : public v1::EmaService::Service {
 public:
  explicit Service(const std::string& bytes) : bytes_(bytes) {}

  grpc::Status Push(grpc::ServerContext* /*context*/, grpc::ServerReader<v1::PushRequest>* reader,
                    v1::PushResponse* /*response*/) override {
    return ReadAll(*reader) == bytes_.size() ? grpc::Status::OK : grpc::Status::CANCELLED;
  }

  grpc::Status Snapshot(grpc::ServerContext* /*context*/, const v1::SnapshotRequest* /*request*/,
                        grpc::ServerWriter<v1::SnapshotResponse>* writer) override {
    WriteAll(bytes_, *writer);
    return grpc::Status::OK;
  }

 private:
  const std::string& bytes_;
};

void Serve(const std::string& bytes) {
  Service service(bytes);
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&service)
                          .BuildAndStart();
  std::cout << "127.0.0.1:" << port << '\n' << std::flush;
  server->Wait();
}

bool Stream(v1::EmaService::Stub& stub, const std::string& mode, const std::string& bytes,
            const Mapping& kept) {
  grpc::ClientContext context;
  if (mode != "push") {
    const auto reader = stub.Snapshot(&context, {});
    return ReadAll(*reader, kept) == bytes.size() && reader->Finish().ok();
  }
  v1::PushResponse response;
  const auto writer = stub.Push(&context, &response);
  WriteAll(bytes, *writer);
  return writer->WritesDone() && writer->Finish().ok();
}

}  // namespace
}  // namespace ema

int main(int argc, char** argv) {
  const std::string mode = argc > 2 ? argv[1] : "";
  if (argc != (mode == "serve" ? 3 : 4)) return 2;
  const std::string bytes(std::strtoull(argv[2], nullptr, 10), 'x');
  if (mode == "serve") {
    ema::Serve(bytes);
    return 0;
  }
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  ema::v1::EmaService::Stub stub(
      grpc::CreateCustomChannel(argv[3], grpc::InsecureChannelCredentials(), arguments));
  for (std::string line; std::getline(std::cin, line);) {
    const ema::Stopwatch time;
    const auto kept = mode == "keep" ? ema::Mapping::Anonymous(std::ssize(bytes)) : ema::Mapping();
    if (!kept.ok() || !ema::Stream(stub, mode, bytes, *kept)) return 1;
    std::cout << time.Seconds() << '\n' << std::flush;
  }
}
