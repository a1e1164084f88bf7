# cmake -S examples/c -B build -Dprecast_DIR="$(precast info --cmake-dir)"
cmake_minimum_required(VERSION 3.22)
project(precast_example LANGUAGES C)

find_package(precast 0.1 CONFIG REQUIRED)

# The examples need CUDA for their own memory and stream. Precast needs none of it to link.
find_path(CUDA_INCLUDE_DIR cuda.h REQUIRED HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_library(CUDA_DRIVER NAMES libcuda.so.1 REQUIRED HINTS ENV LD_LIBRARY_PATH)

foreach(program matmul experts decoder)
  add_executable(${program} ${program}.c)
  target_include_directories(${program} SYSTEM PRIVATE "${CUDA_INCLUDE_DIR}")
  target_link_libraries(${program} PRIVATE precast::precast "${CUDA_DRIVER}" m)
endforeach()
