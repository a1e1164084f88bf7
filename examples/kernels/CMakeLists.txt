# cmake -S examples/kernels -B build -Dprecast_DIR="$(precast info --cmake-dir)"
cmake_minimum_required(VERSION 3.22)
project(precast_kernels_example LANGUAGES C)

find_package(precast 0.1 CONFIG REQUIRED)

# The caller needs CUDA for its own memory and stream. The kernels come from the pack.
find_path(CUDA_INCLUDE_DIR cuda.h REQUIRED HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_library(CUDA_DRIVER NAMES libcuda.so.1 REQUIRED HINTS ENV LD_LIBRARY_PATH)

add_executable(call_from_c call_from_c.c)
target_include_directories(call_from_c SYSTEM PRIVATE "${CUDA_INCLUDE_DIR}")
target_link_libraries(call_from_c PRIVATE precast::precast "${CUDA_DRIVER}" m)
