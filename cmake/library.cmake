# Makes a static library of the files in some folders, relative to the current one:
#
#   ema_library(NAME FOLDERS folder... [PUBLIC library...] [PRIVATE library...])
#
# Its include path is a tree of links to its own files alone. So a file can include only the headers
# of libraries that its own library names, and dependencies cannot come to point both ways unseen.
function(ema_library name)
  cmake_parse_arguments(ARG "" "TYPE" "FOLDERS;PUBLIC;PRIVATE" ${ARGN})
  list(TRANSFORM ARG_FOLDERS APPEND /*.cc OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  list(TRANSFORM ARG_FOLDERS APPEND /*.h OUTPUT_VARIABLE patterns)
  file(GLOB headers CONFIGURE_DEPENDS ${patterns})

  set(tree ${PROJECT_BINARY_DIR}/include/${name})
  file(REMOVE_RECURSE ${tree})
  file(MAKE_DIRECTORY ${tree})
  foreach(file ${headers} ${sources})
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${file})
    cmake_path(GET path PARENT_PATH folder)
    file(MAKE_DIRECTORY ${tree}/${folder})
    file(CREATE_LINK ${file} ${tree}/${path} SYMBOLIC)
  endforeach()

  if(NOT ARG_TYPE)
    set(ARG_TYPE STATIC)
  endif()
  add_library(${name} ${ARG_TYPE} ${sources})
  target_include_directories(${name} PUBLIC ${tree})
  target_link_libraries(${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
