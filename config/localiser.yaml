# docs/parameters.md lists every parameter. The localiser also accepts all matcher parameters.
/**:
  ros__parameters:
    map_path: ""      # map file, for relocalisation after a restart
    read_only: false  # true localises in that map without modifying it
    map_frame: map
    odom_frame: odom
    base_frame: base_link
    publish_tf: true  # false if AMCL or a SLAM system publishes the transform
