ema_library(ema_client FOLDERS cpp/ema cpp/connection cpp/launch cpp/shards cpp/reader cpp/files
  cpp/capture cpp/lending cpp/session cpp/tracker
  PUBLIC ema_common
  PRIVATE ema_secrets ema_wire PkgConfig::GRPC PkgConfig::XXHASH nlohmann_json::nlohmann_json)
target_include_directories(ema_client PUBLIC cpp)
add_library(ema_sidecar::client ALIAS ema_client)

ema_library(ema_cli FOLDERS cli PUBLIC ema_client PRIVATE nlohmann_json::nlohmann_json)

add_executable(emactl cli/main/emactl.cc)
target_link_libraries(emactl PRIVATE ema_cli CLI11::CLI11)

if(EMA_BUILD_PYTHON)
  add_subdirectory(python)
endif()
