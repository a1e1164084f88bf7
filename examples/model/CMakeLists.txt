# cmake -S examples/model -B build -Dprecast_DIR="$(precast info --cmake-dir)"
cmake_minimum_required(VERSION 3.22)
project(precast_model_example LANGUAGES C)

find_package(precast 0.1 CONFIG REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE precast::precast m)
