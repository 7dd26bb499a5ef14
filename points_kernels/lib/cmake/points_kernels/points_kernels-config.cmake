# Defines the target points_kernels::points_kernels. Put the Python package's folder in CMAKE_PREFIX_PATH.
if(NOT TARGET points_kernels::points_kernels)
  get_filename_component(_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(points_kernels::points_kernels SHARED IMPORTED)
  set_target_properties(points_kernels::points_kernels PROPERTIES
    IMPORTED_LOCATION "${_package}/lib/libpoints_kernels.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_package}/include")
  unset(_package)
endif()
