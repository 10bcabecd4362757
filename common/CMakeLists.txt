ema_library(ema_base FOLDERS base
  PUBLIC absl::cord absl::status absl::statusor absl::strings absl::str_format Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::XXHASH)
target_compile_features(ema_base PUBLIC cxx_std_20)
set_source_files_properties(base/release.cc PROPERTIES
  COMPILE_DEFINITIONS EMA_VERSION="${PROJECT_VERSION}")

ema_library(ema_os FOLDERS os PUBLIC ema_base)
ema_library(ema_tensor FOLDERS tensor PUBLIC ema_base PRIVATE nlohmann_json::nlohmann_json)
ema_library(ema_schedule FOLDERS schedule PUBLIC ema_tensor)
ema_library(ema_protocol FOLDERS protocol PUBLIC ema_os ema_tensor PRIVATE PkgConfig::XXHASH)
ema_library(ema_cuda FOLDERS cuda PUBLIC ema_tensor PRIVATE ${CMAKE_DL_LIBS})

# All that needs neither Protobuf nor OpenSSL.
add_library(ema_common INTERFACE)
target_link_libraries(ema_common INTERFACE ema_cuda ema_protocol ema_schedule)

ema_library(ema_secrets FOLDERS protocol/secrets PUBLIC ema_protocol PRIVATE OpenSSL::Crypto)
ema_library(ema_wire FOLDERS protocol/wire PUBLIC ema_protocol ema_schedule ema_proto)
