# Everything is looked for before anything fails, so that one error names all that is missing.
set(missing_packages "")
macro(ema_require found)
  if(NOT ${found})
    list(APPEND missing_packages ${ARGN})
  endif()
endmacro()

find_package(Threads REQUIRED)
find_package(absl CONFIG QUIET)
ema_require(absl_FOUND libabsl-dev)
find_package(OpenSSL QUIET COMPONENTS Crypto)
ema_require(OpenSSL_FOUND libssl-dev)
find_package(Protobuf QUIET)
ema_require(Protobuf_FOUND libprotobuf-dev)
ema_require(Protobuf_PROTOC_EXECUTABLE protobuf-compiler)
find_package(spdlog CONFIG QUIET)
ema_require(spdlog_FOUND libspdlog-dev)
find_package(CLI11 CONFIG QUIET)
ema_require(CLI11_FOUND libcli11-dev)
find_package(nlohmann_json CONFIG QUIET)
ema_require(nlohmann_json_FOUND nlohmann-json3-dev)

find_package(PkgConfig QUIET)
ema_require(PKG_CONFIG_FOUND pkg-config)
pkg_check_modules(GRPC QUIET IMPORTED_TARGET grpc++)
ema_require(GRPC_FOUND libgrpc++-dev)
pkg_check_modules(HWY QUIET IMPORTED_TARGET libhwy)
ema_require(HWY_FOUND libhwy-dev)
pkg_check_modules(PROMETHEUS QUIET IMPORTED_TARGET prometheus-cpp-core prometheus-cpp-pull)
ema_require(PROMETHEUS_FOUND prometheus-cpp-dev)
pkg_check_modules(TOML QUIET IMPORTED_TARGET tomlplusplus)
if(NOT TOML_FOUND)
  # Where it is packaged as headers alone, it has no file for pkg-config.
  find_package(tomlplusplus CONFIG QUIET)
  ema_require(tomlplusplus_FOUND libtomlplusplus-dev)
  add_library(PkgConfig::TOML INTERFACE IMPORTED)
  target_link_libraries(PkgConfig::TOML INTERFACE tomlplusplus::tomlplusplus)
endif()
pkg_check_modules(XXHASH QUIET IMPORTED_TARGET libxxhash)
ema_require(XXHASH_FOUND libxxhash-dev)

find_library(GRPC_REFLECTION grpc++_reflection)
ema_require(GRPC_REFLECTION libgrpc++-dev)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
ema_require(GRPC_CPP_PLUGIN protobuf-compiler-grpc)
# Few builds of gRPC come with its .proto files.
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto REQUIRED NO_DEFAULT_PATH
          PATHS /usr/share/grpc-proto ${CMAKE_CURRENT_LIST_DIR})

# nanobind, nvcc and LibTorch come from the packages of one Python: .venv's, unless another is named.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(EMA_BUILD_PYTHON)
  ema_require(Python_Development.Module_FOUND python3-dev)
endif()

if(missing_packages)
  list(REMOVE_DUPLICATES missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "System packages are missing. On Debian, run:\n"
                      "  apt-get install ${missing_packages}\n"
                      "With no root, see scripts/wheel in docs/guides/install.md.")
endif()

# Sets `result` to the folder of a Python package. With no such package it is empty, unless REQUIRED.
function(ema_find_wheel package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET RESULT_VARIABLE failed)
  if(failed AND REQUIRED IN_LIST ARGN)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no ${package} package. Run scripts/setup, or "
                        "name a Python that has it with -DPython_EXECUTABLE=...")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
ema_find_wheel(nvidia.cu13 CUDA_DIR)

# The product builds without torch. If there is one, it is emad's default, and C++ trainers link it.
if(EMA_BUILD_TESTS)
  ema_find_wheel(torch TORCH_DIR REQUIRED)
else()
  ema_find_wheel(torch TORCH_DIR)
endif()
if(TORCH_DIR)
  # conda's is a link, and finds its own libraries only beside the file itself.
  file(REAL_PATH ${TORCH_DIR}/lib/libtorch_cpu.so libtorch)
  cmake_path(GET libtorch PARENT_PATH LIBTORCH_FOLDER)
  # Not find_package(Torch), which asks for a CUDA toolkit whenever the wheel was built with one.
  # Link this privately: torch/include has its own fmt, which must not meet spdlog's.
  add_library(LibTorch INTERFACE)
  add_library(ema_sidecar::torch ALIAS LibTorch)
  target_include_directories(LibTorch SYSTEM INTERFACE
    ${TORCH_DIR}/include ${TORCH_DIR}/include/torch/csrc/api/include)
  target_link_libraries(LibTorch INTERFACE ${TORCH_DIR}/lib/libtorch_cpu.so ${TORCH_DIR}/lib/libc10.so)
endif()
