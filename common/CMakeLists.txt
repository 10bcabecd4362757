add_library(ema_common STATIC
  addition.cc address.cc byte_stream.cc cgroup.cc commit_word.cc cuda/driver.cc cuda/gpu.cc
  delta.cc dtype.cc fd_socket.cc layout.cc memfd.cc process_limits.cc profile.cc release.cc
  safetensors_format.cc shadow_device.cc
  schedule.cc shards.cc status.cc strided.cc tensor.cc text.cc thread_pool.cc uncached_copy.cc
  typed.cc units.cc wrapped_names.cc)
set_source_files_properties(release.cc PROPERTIES COMPILE_DEFINITIONS EMA_VERSION="${PROJECT_VERSION}")
target_include_directories(ema_common PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_features(ema_common PUBLIC cxx_std_20)
target_link_libraries(ema_common PUBLIC
  absl::status absl::statusor absl::strings absl::str_format Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::XXHASH)

add_library(ema_secrets STATIC secrets.cc)
target_link_libraries(ema_secrets PUBLIC ema_common PRIVATE OpenSSL::Crypto)

add_library(ema_wire STATIC wire.cc)
target_link_libraries(ema_wire PUBLIC ema_common ema_proto)
