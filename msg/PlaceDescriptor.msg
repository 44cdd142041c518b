# One keyframe's global descriptor. Compare by dot product, and only if model_id is equal.

std_msgs/Header header  # Header of the keyframe's image

int64 keyframe_id
uint32 run_id
string model_id
float32[] descriptor  # L2-normalised
