# Built by scripts/fuzz, with the preset "fuzz".

# The handlers, without the gRPC server in front of them.
set(handlers connections/access connections/connections connections/fd_server
  handlers/delta_weights handlers/push handlers/register handlers/shared_weights handlers/snapshot)
list(TRANSFORM handlers REPLACE ".+" "${PROJECT_SOURCE_DIR}/server/rpc/\\0.cc")
add_library(ema_handlers STATIC ${handlers})
target_include_directories(ema_handlers PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ema_handlers PUBLIC ema_model ema_log ema_secrets ema_wire)

function(ema_add_fuzzer name)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE ${ARGN})
  target_include_directories(${name}_fuzzer PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endfunction()

ema_add_fuzzer(delta ema_common)
ema_add_fuzzer(fd_socket ema_handlers)
ema_add_fuzzer(manifest ema_storage)
ema_add_fuzzer(requests ema_handlers)
ema_add_fuzzer(safetensors ema_common)
