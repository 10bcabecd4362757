# Compiles the GPU kernels into an image that emad hands to the driver, so nothing links CUDA.

option(EMA_WITH_CUDA "Build the GPU kernels, if there is an nvcc" ON)
set(EMA_CUDA_ARCHITECTURES "70;75;80;86;89;90;100;120" CACHE STRING
    "The GPUs to compile for, if nvcc knows them. The first also gets PTX, for any later GPU")

option(EMA_CUDA_ALLOW_SPILLS "Accept slower kernels from an nvcc that spills their registers" OFF)

set(EMA_NVCC_FLAGS -std=c++20 -ccbin ${CMAKE_CXX_COMPILER} -Werror=all-warnings
    -Wno-deprecated-gpu-targets)
if(NOT EMA_CUDA_ALLOW_SPILLS)
  list(APPEND EMA_NVCC_FLAGS -Xptxas=--warn-on-spills,--warning-as-error)
endif()

# An nvcc must be 12.4 or later, for __maxnreg__, and must accept the C++ compiler.
function(ema_check_nvcc result program)
  set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/probe.cu)
  file(WRITE ${probe} "__global__ __maxnreg__(32) void Probe() {}\n")
  execute_process(COMMAND ${program} ${EMA_NVCC_FLAGS} -ptx -o ${probe}.ptx ${probe}
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Embeds the kernels of `source` in `holder`, a source file of the current folder.
function(ema_embed_gpu_kernels source holder)
  if(EMA_WITH_CUDA)
    # The machine's own comes first, since it is the likelier to suit the driver.
    find_program(EMA_NVCC nvcc VALIDATOR ema_check_nvcc PATHS /usr/local/cuda/bin ${CUDA_DIR}/bin)
  endif()
  if(NOT EMA_WITH_CUDA OR NOT EMA_NVCC)
    message(NOTICE "Building without GPU kernels: emad will keep shadows on the host only")
    return()
  endif()
  execute_process(COMMAND ${EMA_NVCC} --version OUTPUT_VARIABLE about COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "release ([0-9]+)" _ "${about}")
  set(release ${CMAKE_MATCH_1})
  execute_process(COMMAND ${EMA_NVCC} --list-gpu-arch OUTPUT_VARIABLE known)
  foreach(architecture ${EMA_CUDA_ARCHITECTURES})
    if(known MATCHES "compute_${architecture}\n")
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  if(NOT architectures)
    message(FATAL_ERROR "${EMA_NVCC} knows none of the GPUs ${EMA_CUDA_ARCHITECTURES}")
  endif()
  list(GET architectures 0 oldest)
  set(targets -gencode=arch=compute_${oldest},code=compute_${oldest})
  foreach(architecture ${architectures})
    list(APPEND targets -gencode=arch=compute_${oldest},code=sm_${architecture})
  endforeach()
  set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  # Drivers before 550 cannot read every kind of compression.
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${EMA_NVCC} ${EMA_NVCC_FLAGS} -fatbin --no-compress ${targets}
            -I${PROJECT_SOURCE_DIR} -MD -MF ${image}.d -o ${image}
            ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source}
    DEPFILE ${image}.d
    COMMENT "Compiling the GPU kernels for ${architectures} with ${EMA_NVCC}"
    VERBATIM)
  set_source_files_properties(${holder} PROPERTIES
    COMPILE_DEFINITIONS "EMA_KERNEL_IMAGE=\"${image}\";EMA_KERNEL_CUDA=${release}"
    OBJECT_DEPENDS ${image})
endfunction()
