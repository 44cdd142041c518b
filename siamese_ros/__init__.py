"""Loop closures, localisation and focus fusion from cameras, for ROS 2."""

from pkgutil import extend_path

# The generated `siamese_ros.msg` package is in the colcon install space. Without `extend_path`, a
# source tree or a pip installation would shadow it.
__path__ = extend_path(__path__, __name__)
