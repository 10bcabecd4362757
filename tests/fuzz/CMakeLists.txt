# Built by scripts/fuzz, with the preset "fuzz".

function(ema_add_fuzzer name)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE ${ARGN})
  target_include_directories(${name}_fuzzer PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endfunction()

ema_add_fuzzer(delta ema_common)
ema_add_fuzzer(fd_socket ema_handlers ema_log)
ema_add_fuzzer(manifest ema_files)
ema_add_fuzzer(requests ema_handlers ema_log)
ema_add_fuzzer(safetensors ema_common)
