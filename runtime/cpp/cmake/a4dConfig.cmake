include("${CMAKE_CURRENT_LIST_DIR}/a4dTargets.cmake")
