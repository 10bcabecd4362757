find_package(GTest CONFIG REQUIRED)

set(EMA_TEST_DAEMON "" CACHE FILEPATH "An emad for the C++ tests, instead of this build's")

# Each program is one CTest test: starting one loads LibTorch, which takes longer than most cases.
function(ema_add_test name label)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock_main)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${name} PRIVATE EMAD_PROGRAM="$<IF:$<BOOL:${EMA_TEST_DAEMON}>,${EMA_TEST_DAEMON},./bin/emad>")
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
  set_tests_properties(${name} PROPERTIES LABELS ${label})
endfunction()

file(GLOB_RECURSE core_tests CONFIGURE_DEPENDS common/*_test.cc server/*_test.cc)
list(FILTER core_tests EXCLUDE REGEX "libtorch_test.cc$")
ema_add_test(core_test core SOURCES ${core_tests} LIBRARIES ema_checkpoint ema_libtorch PkgConfig::HWY)
target_include_directories(core_test SYSTEM PRIVATE ${CUDA_DIR}/include)

if(EMA_WITH_CUDA AND EMA_NVCC AND NOT EMA_CUDA_ALLOW_SPILLS)
  add_test(NAME spill_test
    COMMAND ${EMA_NVCC} ${EMA_NVCC_FLAGS} -cubin -arch=sm_90 -o spill.cubin
            ${CMAKE_CURRENT_SOURCE_DIR}/server/compute/cuda/spill.cu)
  set_tests_properties(spill_test PROPERTIES LABELS core PASS_REGULAR_EXPRESSION "error.*spilled")
endif()

# It takes only headers from the product.
file(GLOB double_sources CONFIGURE_DEPENDS support/cuda_double/*.cc)
add_library(cuda_double MODULE ${double_sources})
target_include_directories(cuda_double PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(cuda_double PRIVATE Threads::Threads)
set_target_properties(cuda_double PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# These are preloaded into the processes of a test.
foreach(name cgroup_double mid_update slow_disk whole_pages)
  add_library(${name} MODULE support/preloaded/${name}.cc)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()

file(GLOB client_tests CONFIGURE_DEPENDS client/cli/*_test.cc client/cpp/*/*_test.cc)
ema_add_test(client_test client SOURCES ${client_tests} LIBRARIES ema_client ema_cli)
if(NOT EMA_TEST_DAEMON)
  add_dependencies(client_test emad)
endif()

ema_add_test(libtorch_test libtorch
  SOURCES client/cpp/torch_test.cc server/compute/kernel_libtorch_test.cc
  LIBRARIES ema_client ema_compute LibTorch PkgConfig::HWY)
add_dependencies(libtorch_test emad)

# A program of its own, since it tells all of LibTorch that it is a ROCm build.
ema_add_test(rocm_test libtorch SOURCES client/cpp/torch_rocm_test.cc LIBRARIES ema_client LibTorch)
