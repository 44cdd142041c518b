# A loop closure between an image (the query) and an earlier keyframe (the match).
# Publication can be delayed by several frames, until later frames confirm the match.

std_msgs/Header header        # Header of the query image
std_msgs/Header match_header  # Header of the matched image

int64 query_keyframe_id  # -1 if the query image did not become a keyframe
int64 match_keyframe_id
uint32 query_run_id  # Session id. Every start or reset of the matcher begins a session
uint32 match_run_id  # Less than query_run_id if the match is from an earlier session of the map

uint32 event_id      # Revisit id, shared by all closures of one revisit
bool first_in_event  # First closure of the revisit. Closures with more inliers have better poses

float32 score   # Probability that the match is correct
uint32 inliers  # Count of correspondences that pass geometric verification

uint8 POSE_NONE=0           # No calibration or no pose estimate
uint8 POSE_ROTATION_ONLY=1  # No translation. The rotation can be coarse: see the covariance
uint8 POSE_UP_TO_SCALE=2    # The position is a unit vector
uint8 POSE_METRIC=3         # The position is in metres
uint8 pose_kind

# Pose of the query's optical frame in the match's: p_match = R p_query + t.
# Unknown components are NaN.
geometry_msgs/Pose match_from_query

# Row-major 6x6 covariance of (x, y, z, rotation about x, y, z), on the fixed axes of the
# match's optical frame. Unobservable components have a variance of 1e6.
float64[36] covariance
