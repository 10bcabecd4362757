add_library(ema_client STATIC
  cpp/assembly.cc cpp/autostart.cc cpp/capture.cc cpp/channel.cc cpp/client.cc cpp/constants.cc
  cpp/family.cc cpp/folder_daemon.cc cpp/gpu_copier.cc cpp/gpu_exports.cc cpp/hold.cc cpp/import.cc
  cpp/initial_state.cc cpp/lending.cc cpp/lent_block.cc cpp/live_tracker.cc cpp/local_link.cc
  cpp/patience.cc cpp/private_daemon.cc cpp/pull.cc cpp/reconnect.cc cpp/releases.cc cpp/reload.cc
  cpp/reserved_step.cc cpp/retrials.cc cpp/safetensors.cc cpp/safetensors_reader.cc cpp/sampler.cc
  cpp/sender.cc cpp/session.cc cpp/side_stream.cc cpp/slot.cc cpp/snapshot.cc cpp/stats_json.cc
  cpp/status_wait.cc cpp/summed_weights.cc cpp/synthesize.cc cpp/tracked_model.cc cpp/tracker.cc
  cpp/transports.cc cpp/wait_meter.cc cpp/warning.cc cpp/watcher.cc)
target_include_directories(ema_client PUBLIC cpp)
target_link_libraries(ema_client PUBLIC ema_common PRIVATE
  ema_secrets ema_wire PkgConfig::GRPC PkgConfig::XXHASH nlohmann_json::nlohmann_json)
add_library(ema_sidecar::client ALIAS ema_client)

add_library(ema_cli STATIC
  cli/commands.cc cli/diagnosis.cc cli/doctor.cc cli/parse_schedule.cc cli/probe_run.cc
  cli/progress_bar.cc cli/rates.cc cli/table.cc cli/terminal.cc cli/top.cc)
target_link_libraries(ema_cli PUBLIC ema_client PRIVATE nlohmann_json::nlohmann_json)

add_executable(emactl cli/main.cc)
target_link_libraries(emactl PRIVATE ema_cli CLI11::CLI11)

if(EMA_BUILD_PYTHON)
  add_subdirectory(python)
endif()
