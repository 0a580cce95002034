cmake_minimum_required(VERSION 3.21)
project(a4d VERSION 0.3.0 LANGUAGES CXX)

option(A4D_BUILD_TOOLS "Build a4d-score and a4d-bench" ${PROJECT_IS_TOP_LEVEL})
option(A4D_BUILD_TESTS "Build a4d-test, under the address and undefined-behaviour sanitizers" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(JPEG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PNG REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h REQUIRED)
find_library(EXIF_LIBRARY exif REQUIRED)
find_path(WEBP_INCLUDE_DIR webp/demux.h REQUIRED)
find_library(WEBP_LIBRARY webp REQUIRED)
find_library(WEBP_DEMUX_LIBRARY webpdemux REQUIRED)
find_path(ORT_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

set(sources src/cores.cpp src/decode.cpp src/detector.cpp src/jpeg.cpp src/limits.cpp src/png.cpp src/resize.cpp
            src/session.cpp src/views.cpp src/webp.cpp)

function(a4d_configure target)
  target_compile_features(${target} PUBLIC cxx_std_17)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
  target_include_directories(${target} SYSTEM PRIVATE ${ORT_INCLUDE_DIR} ${EXIF_INCLUDE_DIR} ${WEBP_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE ${ORT_LIBRARY} ${EXIF_LIBRARY} ${WEBP_DEMUX_LIBRARY} ${WEBP_LIBRARY}
                                          JPEG::JPEG PNG::PNG ZLIB::ZLIB Threads::Threads
                                          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
  if(NOT MSVC)
    # A fused multiply-add would change the resize filter's weights.
    target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off)
  endif()
endfunction()

# Shared, so that a program that uses it needs none of its dependencies' headers or link flags.
add_library(a4d SHARED ${sources})
add_library(a4d::a4d ALIAS a4d)
a4d_configure(a4d)
set_target_properties(a4d PROPERTIES WINDOWS_EXPORT_ALL_SYMBOLS ON)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # The installed library finds its dependencies in a directory beside it, so the prefix can be moved.
  set(dependency_directory ${CMAKE_INSTALL_LIBDIR}/a4d)
  set_target_properties(a4d PROPERTIES INSTALL_RPATH "$ORIGIN/a4d")
  # conda-forge's ONNX Runtime may need a newer libstdc++ than the compiler's, and brings it. A program loads its own
  # libstdc++ first, so it needs the same directory.
  get_filename_component(ort_directory ${ORT_LIBRARY} DIRECTORY)
  target_link_options(a4d INTERFACE "LINKER:--allow-shlib-undefined" "$<BUILD_INTERFACE:LINKER:-rpath,${ort_directory}>"
                      "$<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${dependency_directory}>")
  install(TARGETS a4d EXPORT a4dTargets RUNTIME_DEPENDENCY_SET dependencies INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(RUNTIME_DEPENDENCY_SET dependencies DESTINATION ${dependency_directory} DIRECTORIES ${ort_directory}
          PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so" POST_EXCLUDE_REGEXES "^(/usr)?/lib")
  # ONNX Runtime loads its GPU providers at run time, from its own directory.
  file(GLOB providers ${ort_directory}/libonnxruntime_providers_*.so)
  install(FILES ${providers} DESTINATION ${dependency_directory})
else()
  install(TARGETS a4d EXPORT a4dTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endif()

install(DIRECTORY include/ TYPE INCLUDE)
install(FILES ../../LICENSE TYPE DOC)
install(EXPORT a4dTargets NAMESPACE a4d:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/a4d)
write_basic_package_version_file(a4dConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/a4dConfig.cmake ${PROJECT_BINARY_DIR}/a4dConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/a4d)

if(A4D_BUILD_TOOLS)
  set(types_file ${PROJECT_SOURCE_DIR}/../a4d/image_types.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${types_file})
  file(READ ${types_file} types)
  string(REGEX MATCH "^([^\r\n]*)[\r\n]+(.*[^\r\n])" types "${types}")
  set(signatures "${CMAKE_MATCH_2}")
  string(REPLACE " " "|" suffixes "${CMAKE_MATCH_1}")
  string(REGEX REPLACE "[\r\n]+" "|" signatures "${signatures}")
  file(CONFIGURE OUTPUT image_types.hpp @ONLY CONTENT [[
constexpr const char* kImageSuffixes = R"re(\.(@suffixes@))re";
constexpr const char* kImageSignatures = R"re(@signatures@)re";
]])
  add_executable(a4d-score tools/score.cpp)
  target_include_directories(a4d-score PRIVATE ${PROJECT_BINARY_DIR})
  target_link_libraries(a4d-score PRIVATE a4d nlohmann_json::nlohmann_json)

  add_executable(a4d-bench tools/bench.cpp)
  a4d_configure(a4d-bench)
  target_link_libraries(a4d-bench PRIVATE a4d)
endif()

if(A4D_BUILD_TESTS)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_executable(a4d-test tests/test.cpp ${sources})
  a4d_configure(a4d-test)
  target_compile_options(a4d-test PRIVATE -O1 -g1 ${sanitizers})
  target_link_options(a4d-test PRIVATE ${sanitizers} $<TARGET_PROPERTY:a4d,INTERFACE_LINK_OPTIONS>)
endif()
