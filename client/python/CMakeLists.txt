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
file(GLOB entries ${package}/*)
foreach(entry ${entries})
  if(IS_SYMLINK ${entry})
    file(REMOVE ${entry})
  endif()
endforeach()
set(source ${CMAKE_CURRENT_SOURCE_DIR}/ema_sidecar)
file(GLOB names CONFIGURE_DEPENDS RELATIVE ${source}
  ${source}/*.py ${source}/*.pyi ${source}/py.typed ${source}/*/__init__.py)
list(TRANSFORM names REPLACE "/.*" "")
foreach(name ${names})
  file(CREATE_LINK ${source}/${name} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emad ${package}/bin/emad SYMBOLIC)
