cmake_minimum_required(VERSION 3.25)
# The one place of the version. The programs, the extension and the wheel all take it from here.
project(ema_sidecar VERSION 0.1.0 LANGUAGES NONE)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "ema-sidecar runs only on Linux, so install it on a Linux machine or in a "
                      "Linux container.")
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "There is no C++ compiler. On Debian, run:\n  apt-get install g++")
endif()
enable_language(C CXX)

option(EMA_BUILD_PYTHON "Build the Python package" ${PROJECT_IS_TOP_LEVEL})
option(EMA_BUILD_TESTS "Build the tests and the C++ example" ${PROJECT_IS_TOP_LEVEL})
option(EMA_INSTALL "Add the rules of cmake --install" ${PROJECT_IS_TOP_LEVEL})
option(EMA_BUILD_FUZZERS "Build the libFuzzer targets, which needs Clang" OFF)
set(EMA_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With paths relative to the checkout, a second checkout finds the first one's objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
      ${CCACHE})
endif()

# A file that includes LibTorch takes up to 3 GiB to compile, so memory limits the jobs too.
cmake_host_system_information(RESULT machine QUERY NUMBER_OF_LOGICAL_CORES TOTAL_PHYSICAL_MEMORY)
list(GET machine 0 cores)
list(GET machine 1 mebibytes)
math(EXPR jobs "(${mebibytes} + 1536) / 3072")
if(jobs GREATER cores)
  set(jobs ${cores})
elseif(jobs LESS 1)
  set(jobs 1)
endif()
set_property(GLOBAL APPEND PROPERTY JOB_POOLS compile=${jobs})
set(CMAKE_JOB_POOL_COMPILE compile)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(EMA_SANITIZE)
  add_compile_options(-fsanitize=${EMA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # A sanitizer calls dlopen on the program's behalf, and only the old kind of RPATH reaches it.
  add_link_options(-fsanitize=${EMA_SANITIZE} LINKER:--disable-new-dtags)
endif()

include(cmake/dependencies.cmake)
include(cmake/gpu_kernels.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(server)
add_subdirectory(client)
if(EMA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
endif()
if(EMA_INSTALL)
  include(cmake/install.cmake)
endif()
if(EMA_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
