cmake_minimum_required(VERSION 3.21)
project(edgeproof_llama C CXX)

if(NOT LLAMA)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-binary :all:
            --no-build-isolation --requirement ${PROJECT_SOURCE_DIR}/source.txt --dest source
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB archive ${PROJECT_BINARY_DIR}/source/*.tar.gz)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR}/source)
  file(GLOB found ${PROJECT_BINARY_DIR}/source/*/vendor/llama.cpp)
  set(LLAMA ${found} CACHE PATH "llama.cpp's source")
endif()

# One library that exports only the bridge, so that another llama.cpp can be loaded beside it.
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(GGML_NATIVE ON CACHE BOOL "")
foreach(wanted LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
  set(${wanted} ON CACHE BOOL "")
endforeach()
# The server's web page would be downloaded.
foreach(unused GGML_METAL GGML_BLAS GGML_CCACHE LLAMA_ALL_WARNINGS LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI)
  set(${unused} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${LLAMA} llama EXCLUDE_FROM_ALL)

add_library(bridge MODULE bridge.cpp)
target_link_libraries(bridge PRIVATE llama-common)
set_target_properties(bridge PROPERTIES PREFIX "" OUTPUT_NAME libbridge SUFFIX .so)

# The kernels are compiled as llama.cpp ships them. The code around them would take most of the
# build's time, so it is compiled in a few large units, and optimised only where each token runs it.
set(AROUND bridge llama llama-common mtmd server-context llama-server-impl cpp-httplib)
foreach(target ${AROUND})
  target_compile_options(${target} PRIVATE -O0)
endforeach()
set(COMMON ${LLAMA}/common)
file(GLOB core ${LLAMA}/src/*.cpp)
file(GLOB early_models ${LLAMA}/src/models/[a-f]*.cpp)
file(GLOB late_models ${LLAMA}/src/models/[g-z]*.cpp)
file(GLOB chat ${COMMON}/chat*.cpp ${COMMON}/peg-parser.cpp)
file(GLOB jinja ${COMMON}/jinja/*.cpp)
file(GLOB parsers ${COMMON}/parsers/*.cpp)
file(GLOB support ${COMMON}/json-*.cpp ${COMMON}/common.cpp ${COMMON}/log.cpp ${COMMON}/trie.cpp)
set_target_properties(llama llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(unit core early_models late_models chat jinja parsers support)
  set_source_files_properties(${${unit}} TARGET_DIRECTORY llama llama-common
                              PROPERTIES UNITY_GROUP ${unit} SKIP_UNITY_BUILD_INCLUSION OFF)
endforeach()
set_source_files_properties(  # These clash with others of their unit.
  ${LLAMA}/src/llama-kv-cache-dsv4.cpp ${LLAMA}/src/models/modern-bert.cpp ${COMMON}/chat-tts-norm.cpp
  ${COMMON}/jinja/caps.cpp TARGET_DIRECTORY llama llama-common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(server-context llama-server-impl PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
foreach(name llama-batch llama-kv-cache llama-sampler llama-vocab unicode)
  set_source_files_properties(${LLAMA}/src/${name}.cpp TARGET_DIRECTORY llama
                              PROPERTIES COMPILE_OPTIONS -O1)
endforeach()
foreach(name ggml-backend-meta ggml-backend-reg ggml-opt gguf)
  set_source_files_properties(${LLAMA}/ggml/src/${name}.cpp TARGET_DIRECTORY ggml
                              PROPERTIES COMPILE_OPTIONS -O0)
endforeach()

# The converter imports `gguf` and `conversion` by those names. They move into this package, since
# the `gguf` that other packages install is of another version.
set(PACKAGE ${PROJECT_BINARY_DIR}/package)
file(GLOB modules ${LLAMA}/conversion/*.py ${LLAMA}/gguf-py/gguf/*.py)
foreach(module ${modules})
  file(READ ${module} text)
  string(REGEX REPLACE "\nimport gguf" "\nfrom edgeproof_llama import gguf" text "${text}")
  string(REGEX REPLACE "(\n *from |__import__\\(f\")(gguf|conversion)" "\\1edgeproof_llama.\\2" text "${text}")
  string(REGEX MATCH "[^/]+/[^/]+$" name ${module})
  file(WRITE ${PACKAGE}/${name} "${text}")
endforeach()
file(TOUCH ${PACKAGE}/__init__.py)
file(COPY ${LLAMA}/LICENSE DESTINATION ${PACKAGE})
file(COPY ${LLAMA}/models/templates DESTINATION ${PACKAGE}/models)

install(TARGETS bridge llama-server DESTINATION . COMPONENT bridge)
install(DIRECTORY ${PACKAGE}/ DESTINATION . COMPONENT bridge)
