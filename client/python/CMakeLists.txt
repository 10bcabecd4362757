ema_find_wheel(nanobind NANOBIND_DIR REQUIRED)
find_package(nanobind CONFIG REQUIRED PATHS ${NANOBIND_DIR}/cmake NO_DEFAULT_PATH)

file(GLOB binding CONFIGURE_DEPENDS binding/*.cc)
# The domain shares nothing with other nanobind extensions, whose libstdc++ may be another.
nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ema_sidecar
  ${binding})
target_link_libraries(_native PRIVATE ema_client)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR})
# Any other symbol could clash with the gRPC, Protobuf or Abseil inside grpcio.
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# The build folder holds the whole package: the extension, and links to the sources and the daemon.
set(package ${PROJECT_BINARY_DIR}/python/ema_sidecar)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(GLOB old_links ${package}/*.py ${package}/*.pyi)
file(REMOVE ${old_links} ${package}/py.typed)
file(GLOB sources CONFIGURE_DEPENDS ema_sidecar/*.py ema_sidecar/*.pyi ema_sidecar/py.typed)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
foreach(folder compat integrations)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ema_sidecar/${folder} ${package}/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emad ${package}/bin/emad SYMBOLIC)
