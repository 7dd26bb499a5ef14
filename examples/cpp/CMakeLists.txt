cmake_minimum_required(VERSION 3.18)
project(segment CXX)

find_package(Torch REQUIRED)
find_package(points_kernels REQUIRED)

add_executable(segment segment.cpp)
target_compile_features(segment PRIVATE cxx_std_20)
target_link_libraries(segment PRIVATE torch points_kernels::points_kernels)
