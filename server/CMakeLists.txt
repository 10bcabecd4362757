# Each library comes after those that it may include.

ema_library(ema_log FOLDERS log PUBLIC ema_common PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)

ema_library(ema_libtorch FOLDERS compute/libtorch PUBLIC ema_common)
if(EMA_BUILD_TESTS OR EMA_BUILD_FUZZERS)
  # For the programs that have no loader.
  target_link_options(ema_libtorch INTERFACE LINKER:-rpath,${LIBTORCH_FOLDER})
endif()

ema_library(ema_compute FOLDERS compute compute/cuda
  PUBLIC ema_common PRIVATE ema_libtorch PkgConfig::HWY)
ema_embed_gpu_kernels(compute/cuda/kernel.cu compute/cuda/kernel_image.cc)

ema_library(ema_shadow FOLDERS core/shadow PUBLIC ema_compute)
ema_library(ema_run FOLDERS core/run PUBLIC ema_shadow PRIVATE PkgConfig::XXHASH)
ema_library(ema_intake FOLDERS core/intake PUBLIC ema_run)
ema_library(ema_pins FOLDERS core/pins PUBLIC ema_run)
ema_library(ema_model FOLDERS core/model PUBLIC ema_intake ema_pins PRIVATE ema_log)

ema_library(ema_files FOLDERS storage/files
  PUBLIC ema_run PRIVATE ema_log nlohmann_json::nlohmann_json PkgConfig::XXHASH)
ema_library(ema_archive FOLDERS storage/archive
  PUBLIC ema_files ema_model PRIVATE ema_log PkgConfig::XXHASH)
ema_library(ema_checkpoint FOLDERS storage/checkpoint PUBLIC ema_archive PRIVATE ema_log)

ema_library(ema_connections FOLDERS rpc/connections
  PUBLIC ema_model ema_secrets PRIVATE ema_log ema_wire)
ema_library(ema_handlers FOLDERS rpc/handlers
  PUBLIC ema_connections ema_checkpoint ema_wire PRIVATE ema_log)
ema_library(ema_service FOLDERS rpc/service
  PUBLIC ema_connections ema_checkpoint
  PRIVATE ema_handlers ema_log ema_proto_service ${GRPC_REFLECTION})

ema_library(ema_metrics FOLDERS metrics PUBLIC ema_checkpoint PRIVATE PkgConfig::PROMETHEUS)

ema_library(emad_library TYPE MODULE FOLDERS daemon daemon/options
  PRIVATE ema_service ema_metrics ema_libtorch ema_log ema_proto_health CLI11::CLI11 PkgConfig::TOML)
set_target_properties(emad_library PROPERTIES
  OUTPUT_NAME emad LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_executable(emad daemon/loader/loader.cc)
add_dependencies(emad emad_library)
target_include_directories(emad PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(emad PRIVATE -fno-exceptions)
target_link_libraries(emad PRIVATE ${CMAKE_DL_LIBS})
target_link_options(emad PRIVATE LINKER:--export-dynamic-symbol=accept4)
if(EMA_SANITIZE)
  # The sanitizers' runtime must find libstdc++ when it starts.
  target_link_options(emad PRIVATE LINKER:--no-as-needed)
else()
  target_link_options(emad PRIVATE LINKER:--as-needed)
endif()
# The system ignores $ORIGIN for a program that is given capabilities, or another user or group.
set_target_properties(emad PROPERTIES
  BUILD_RPATH "$ORIGIN;${CMAKE_RUNTIME_OUTPUT_DIRECTORY};${LIBTORCH_FOLDER}")
