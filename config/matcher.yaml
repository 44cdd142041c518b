# docs/parameters.md lists every parameter.
/**:
  ros__parameters:
    backend: auto      # or tensorrt, onnxruntime
    reliability: auto  # `reliable` drops no frame, for replaying bags
    keyframes: auto    # `every_frame` if the SLAM system publishes only keyframes
    map_path: ""       # map file, which persists across restarts
    mask: ""           # mask image, black where the robot's body is visible
