set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# Compiles `root`/`stem`.proto for one generator, "pb" or "grpc.pb", and adds it to `target`.
function(ema_generate target root stem kind)
  set(flags --cpp_out=${generated})
  if(kind STREQUAL "grpc.pb")
    set(flags --grpc_out=${generated} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  endif()
  add_custom_command(
    OUTPUT ${generated}/${stem}.${kind}.cc ${generated}/${stem}.${kind}.h
    COMMAND protobuf::protoc -I ${root} ${flags} ${root}/${stem}.proto
    DEPENDS ${root}/${stem}.proto VERBATIM)
  target_sources(${target} PRIVATE ${generated}/${stem}.${kind}.cc)
  target_compile_options(${target} PRIVATE -w)
endfunction()

# The messages alone. They need no gRPC header.
add_library(ema_proto STATIC)
foreach(stem types service fd_socket)
  ema_generate(ema_proto ${CMAKE_CURRENT_SOURCE_DIR} ema/v1/${stem} pb)
endforeach()
target_include_directories(ema_proto SYSTEM PUBLIC ${generated})
target_link_libraries(ema_proto PUBLIC protobuf::libprotobuf)

add_library(ema_proto_service STATIC)
ema_generate(ema_proto_service ${CMAKE_CURRENT_SOURCE_DIR} ema/v1/service grpc.pb)
target_link_libraries(ema_proto_service PUBLIC ema_proto PkgConfig::GRPC)

# gRPC serves grpc.health.v1 itself, but reflection can describe it only if it is linked in.
add_library(ema_proto_health OBJECT)
ema_generate(ema_proto_health ${GRPC_PROTO_DIR} grpc/health/v1/health pb)
target_link_libraries(ema_proto_health PUBLIC ema_proto)
