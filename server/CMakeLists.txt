# Dependencies point one way: emad -> rpc -> storage -> core -> compute -> libtorch.

add_library(ema_libtorch STATIC compute/libtorch.cc)
target_link_libraries(ema_libtorch PUBLIC ema_common)
if(EMA_BUILD_TESTS OR EMA_BUILD_FUZZERS)
  # For the programs that have no loader.
  target_link_options(ema_libtorch INTERFACE LINKER:-rpath,${LIBTORCH_FOLDER})
endif()

add_library(ema_compute STATIC
  compute/cuda/gpu_device.cc compute/cuda/kernel_image.cc compute/cuda/launcher.cc
  compute/cuda/transfers.cc compute/cuda/work_table.cc compute/devices.cc compute/host_buffer.cc
  compute/host_device.cc compute/kernel.cc compute/memory_budget.cc)
ema_embed_gpu_kernels(compute/cuda/kernel.cu compute/cuda/kernel_image.cc)
target_link_libraries(ema_compute PUBLIC ema_common PRIVATE ema_libtorch PkgConfig::HWY)

add_library(ema_core STATIC
  core/buffer_pool.cc core/decay.cc core/imported.cc core/lineage.cc core/mirror.cc core/model.cc
  core/model_trainers.cc core/registry.cc core/reservation.cc core/saved_run.cc core/snapshot.cc
  core/streamed_weights.cc core/trainer_order.cc core/update.cc core/upload.cc core/version.cc)
target_link_libraries(ema_core PUBLIC ema_compute PRIVATE PkgConfig::XXHASH)

add_library(ema_log STATIC log.cc)
target_link_libraries(ema_log PUBLIC ema_common PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)

add_library(ema_storage STATIC
  storage/archive_file.cc storage/archive_folder.cc storage/archiver.cc storage/checkpointer.cc
  storage/file_system.cc storage/manifest.cc storage/mixer.cc storage/model_folder.cc
  storage/state_folder.cc storage/synthesis.cc storage/tensor_file.cc storage/track_reader.cc
  storage/version_folder.cc)
target_link_libraries(ema_storage PUBLIC ema_core PRIVATE
  ema_log nlohmann_json::nlohmann_json PkgConfig::XXHASH)

add_library(ema_rpc STATIC
  rpc/access.cc rpc/connections.cc rpc/delta_weights.cc rpc/fd_server.cc rpc/push.cc
  rpc/register.cc rpc/releases.cc rpc/reserve.cc rpc/service.cc rpc/shared_weights.cc
  rpc/snapshot.cc rpc/synthesize.cc rpc/watch.cc rpc/watched_calls.cc)
target_link_libraries(ema_rpc PUBLIC ema_storage ema_secrets PRIVATE
  ema_log ema_wire ema_proto_service ${GRPC_REFLECTION})

add_library(ema_metrics STATIC metrics/endpoint.cc metrics/exposition.cc)
target_link_libraries(ema_metrics PUBLIC ema_storage PRIVATE PkgConfig::PROMETHEUS)

add_library(emad_library MODULE
  accept.cc bindings.cc config_file.cc detach.cc expiry_log.cc group.cc main.cc options.cc
  process.cc settings.cc socket_claim.cc)
target_link_libraries(emad_library PRIVATE
  ema_rpc ema_metrics ema_log ema_proto_health CLI11::CLI11 PkgConfig::TOML)
set_target_properties(emad_library PROPERTIES
  OUTPUT_NAME emad LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_executable(emad loader.cc)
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
