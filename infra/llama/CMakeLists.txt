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
foreach(unused GGML_METAL GGML_BLAS GGML_CCACHE LLAMA_ALL_WARNINGS LLAMA_OPENSSL)
  set(${unused} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${LLAMA} llama EXCLUDE_FROM_ALL)

# Of llama.cpp's common library, only what renders a chat.
set(COMMON ${LLAMA}/common)
file(GLOB chat ${COMMON}/chat*.cpp ${COMMON}/peg-parser.cpp)
file(GLOB jinja ${COMMON}/jinja/*.cpp)
file(GLOB parsers ${COMMON}/parsers/*.cpp)
file(GLOB support ${COMMON}/json-*.cpp ${COMMON}/common.cpp ${COMMON}/log.cpp ${COMMON}/trie.cpp)
add_library(bridge MODULE bridge.cpp ${COMMON}/json.cpp ${COMMON}/sampling.cpp ${COMMON}/unicode.cpp
            ${chat} ${jinja} ${parsers} ${support})
target_include_directories(bridge PRIVATE ${COMMON} ${LLAMA}/vendor)
target_compile_features(bridge PRIVATE cxx_std_17)
target_compile_options(bridge PRIVATE -ffunction-sections -fdata-sections)
target_link_options(bridge PRIVATE $<IF:$<PLATFORM_ID:Darwin>,LINKER:-dead_strip,LINKER:--gc-sections>)
target_link_libraries(bridge PRIVATE llama)
set_target_properties(bridge PROPERTIES PREFIX "" OUTPUT_NAME libbridge SUFFIX .so)

# The kernels are compiled as llama.cpp ships them. The code around them would take most of the
# build's time, so it is compiled in a few large units, and optimised only where each token runs it.
file(GLOB core ${LLAMA}/src/*.cpp)
file(GLOB early_models ${LLAMA}/src/models/[a-f]*.cpp)
file(GLOB late_models ${LLAMA}/src/models/[g-z]*.cpp)
set_target_properties(llama bridge PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(unit core early_models late_models chat jinja parsers support)
  set_source_files_properties(${${unit}} TARGET_DIRECTORY llama bridge
                              PROPERTIES UNITY_GROUP ${unit} SKIP_UNITY_BUILD_INCLUSION OFF)
endforeach()
set_source_files_properties(  # These clash with others of their unit.
  ${LLAMA}/src/llama-kv-cache-dsv4.cpp ${LLAMA}/src/models/modern-bert.cpp ${COMMON}/chat-tts-norm.cpp
  ${COMMON}/jinja/caps.cpp TARGET_DIRECTORY llama bridge PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(llama PRIVATE -O0)
target_compile_options(bridge PRIVATE -O0)
foreach(name llama-batch llama-kv-cache llama-vocab unicode)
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

install(TARGETS bridge DESTINATION . COMPONENT bridge)
install(DIRECTORY ${PACKAGE}/ DESTINATION . COMPONENT bridge)
