cmake_minimum_required(VERSION 3.16)
project(siamese_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME}
  msg/LoopClosure.msg
  msg/MotionHint.msg
  msg/PlaceDescriptor.msg
  msg/Similarity.msg
  DEPENDENCIES builtin_interfaces geometry_msgs std_msgs
)

# The message generator already installs a Python package of this name, so
# ament_python_install_package would clash. Our modules go beside its files.
ament_get_python_install_dir(python_dir)
install(DIRECTORY siamese_ros/ DESTINATION ${python_dir}/${PROJECT_NAME}
  PATTERN "__pycache__" EXCLUDE
  PATTERN "*.pyc" EXCLUDE
)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME})

function(install_entry_point name module destination)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/entry_points/${name})
  configure_file(scripts/entry-point.in ${script} @ONLY)
  install(PROGRAMS ${script} DESTINATION ${destination})
endfunction()

install_entry_point(siamese-ros siamese_ros.cli.main bin)
foreach(node fusion localiser matcher player rtabmap_link)
  install_entry_point(${node} siamese_ros.nodes.${node} lib/${PROJECT_NAME})
endforeach()

if(BUILD_TESTING)
  find_package(ament_cmake_pytest REQUIRED)
  ament_add_pytest_test(tests test WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} TIMEOUT 1200)
endif()

ament_export_dependencies(rosidl_default_runtime)
ament_package()
