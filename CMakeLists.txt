cmake_minimum_required(VERSION 3.22)
project(precast VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX ASM)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall> $<$<COMPILE_LANGUAGE:CXX>:-Wextra>)

# Without this check, a copy of the source that lost its links would give a wheel that cannot import.
if(NOT EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/python/precast/_spec/__init__.py")
  message(FATAL_ERROR
    "python/precast/_spec is not a symbolic link to generator/precast_build/spec. Copy the source "
    "with its links, or run `ln -sfn ../../generator/precast_build/spec python/precast/_spec`")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The generator reads the same variable, and says what is wrong with any other value.
if("$ENV{PRECAST_JOBS}" MATCHES "^[1-9][0-9]*$")
  set_property(GLOBAL PROPERTY JOB_POOLS "jobs=$ENV{PRECAST_JOBS}")
  set(CMAKE_JOB_POOL_COMPILE jobs)
  set(CMAKE_JOB_POOL_LINK jobs)
endif()

# A release compiles its kernels once, in one environment, for the wheels of every Python.
set(PRECAST_GENERATOR_PYTHON "" CACHE FILEPATH "The Python that has TVM and nvcc, if it is another")
set(PRECAST_KERNELS "" CACHE PATH "A folder with built_in.pack and notices/, if they are built")
set(generator_python "${Python_EXECUTABLE}")
if(PRECAST_GENERATOR_PYTHON)
  set(generator_python "${PRECAST_GENERATOR_PYTHON}")
endif()

# Sets `variable` to what a Python program prints in the generator's environment.
function(ask_generator variable program)
  execute_process(
    COMMAND "${generator_python}" -c "${program}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/generator"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# Sets `variable` to the folder of an installed Python package, without importing it.
function(find_python_package variable package)
  ask_generator(folder
    "import importlib.util as u; print(list(u.find_spec('${package}').submodule_search_locations)[0])")
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Only for cuda.h and dlpack.h: nothing from either package is linked.
find_python_package(cuda_folder nvidia.cu13)
find_python_package(dlpack_folder tvm_ffi)
ask_generator(cuda_major
  "from precast_build.targets.cuda import toolchain as t; print(t.compiler_version().split('.')[0])")

if(PRECAST_KERNELS)
  set(pack "${PRECAST_KERNELS}/built_in.pack")
  set(notices "${PRECAST_KERNELS}/notices")
else()
  # The generator runs every time. It has its own cache, and leaves an unchanged pack untouched.
  # It reads PRECAST_ARCHITECTURES, PRECAST_CATALOG, PRECAST_DATABASE, PRECAST_JOBS, PRECAST_MACHINE
  # and PRECAST_NVCC from the environment.
  set(pack "${CMAKE_CURRENT_BINARY_DIR}/built_in.pack")
  set(notices "${CMAKE_CURRENT_BINARY_DIR}/notices")
  add_custom_target(kernels
    COMMAND "${generator_python}" -m precast_build build -o "${pack}" --notices "${notices}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/generator"
    BYPRODUCTS "${pack}"
    COMMENT "Generating and compiling kernels"
    USES_TERMINAL VERBATIM)
endif()

# Only this target can include cuda.h.
add_library(cuda_target OBJECT
  csrc/runtime/targets/cuda/device.cc
  csrc/runtime/targets/cuda/driver.cc
  csrc/runtime/targets/cuda/graph.cc
  csrc/runtime/targets/cuda/launch.cc)
set_target_properties(cuda_target PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(cuda_target PRIVATE "PRECAST_CUDA_MAJOR=${cuda_major}")
target_include_directories(cuda_target PRIVATE csrc/include csrc/runtime)
target_include_directories(cuda_target SYSTEM PRIVATE "${cuda_folder}/include")

add_library(precast SHARED
  csrc/runtime/api/devices.cc
  csrc/runtime/api/matmul.cc
  csrc/runtime/api/models.cc
  csrc/runtime/api/operators.cc
  csrc/runtime/api/packs.cc
  csrc/runtime/core/binding.cc
  csrc/runtime/core/built_in_pack.S
  csrc/runtime/core/call.cc
  csrc/runtime/core/expression.cc
  csrc/runtime/core/family.cc
  csrc/runtime/core/interface.cc
  csrc/runtime/core/kernel.cc
  csrc/runtime/core/lookup.cc
  csrc/runtime/core/operator.cc
  csrc/runtime/core/pack.cc
  csrc/runtime/core/selection.cc
  csrc/runtime/core/signature.cc
  csrc/runtime/core/steps.cc
  csrc/runtime/core/tensor.cc
  csrc/runtime/matmul/choices.cc
  csrc/runtime/matmul/layer.cc
  csrc/runtime/matmul/operands.cc
  csrc/runtime/matmul/plan.cc
  csrc/runtime/matmul/preparation.cc
  csrc/runtime/matmul/resolution.cc
  csrc/runtime/matmul/staging.cc
  csrc/runtime/matmul/step.cc
  csrc/runtime/matmul/variables.cc
  csrc/runtime/model/bound_call.cc
  csrc/runtime/model/file.cc
  csrc/runtime/model/index.cc
  csrc/runtime/model/ports.cc
  csrc/runtime/model/stage.cc
  csrc/runtime/model/weights.cc
  csrc/runtime/targets/cpu/device.cc
  csrc/runtime/targets/cpu/image.cc
  csrc/runtime/targets/cpu/processor.cc
  csrc/runtime/targets/cpu/threads.cc
  $<TARGET_OBJECTS:cuda_target>)
set_source_files_properties(csrc/runtime/core/built_in_pack.S PROPERTIES
  COMPILE_DEFINITIONS "PRECAST_PACK_FILE=\"${pack}\"" OBJECT_DEPENDS "${pack}")
target_include_directories(precast PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/csrc/include>" $<INSTALL_INTERFACE:precast/include>)
target_include_directories(precast PRIVATE csrc/runtime)
target_link_libraries(precast PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_link_options(precast PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/csrc/runtime/exports.map")

pybind11_add_module(_native NO_EXTRAS
  csrc/bindings/array.cc csrc/bindings/host_array.cc csrc/bindings/matmul.cc
  csrc/bindings/models.cc csrc/bindings/module.cc csrc/bindings/operators.cc)
target_compile_definitions(_native PRIVATE "PRECAST_VERSION=\"${PROJECT_VERSION}\"")
target_include_directories(_native PRIVATE csrc/runtime)
target_include_directories(_native SYSTEM PRIVATE "${dlpack_folder}/include")
target_link_libraries(_native PRIVATE precast)
# In a cross-build, pybind11 would take the suffix of this machine's Python.
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib" SUFFIX ".${SKBUILD_SOABI}.so")

install(TARGETS _native LIBRARY DESTINATION precast)
install(TARGETS precast EXPORT precast-config LIBRARY DESTINATION precast/lib)
install(FILES csrc/include/precast.h DESTINATION precast/include)
install(DIRECTORY "${notices}/" DESTINATION "${SKBUILD_METADATA_DIR}/licenses")
install(FILES csrc/bindings/LICENSE.pybind11.txt DESTINATION "${SKBUILD_METADATA_DIR}/licenses")

# For find_package(precast). The ABI only grows, so any later release will do.
include(CMakePackageConfigHelpers)
set(version_file "${CMAKE_CURRENT_BINARY_DIR}/precast-config-version.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY AnyNewerVersion)
install(EXPORT precast-config NAMESPACE precast:: DESTINATION precast/lib/cmake/precast)
install(FILES "${version_file}" DESTINATION precast/lib/cmake/precast)
