# Similarity between an image and the previous image.

std_msgs/Header header                  # Header of the image
builtin_interfaces/Time previous_stamp  # Stamp of the previous image; zero if none

bool valid          # False for a first or blank image. The two values are then NaN
float32 similarity  # 1 for identical images, near 0 for unrelated images
float32 divergence  # Texture-weighted patch displacement, in cells of the 16x10 grid
