# Camera ego-motion since the previous image. Unknown values are NaN.

std_msgs/Header header                  # Header of the image
builtin_interfaces/Time previous_stamp  # Stamp of the previous image; zero if none

uint8 TRAVEL_UNKNOWN=0
uint8 TRAVEL_STILL=1
uint8 TRAVEL_FORWARD=2
uint8 TRAVEL_BACKWARD=3
uint8 travel  # Along the optical axis. STILL in pure rotation; UNKNOWN for a duplicate image

uint8 TURN_UNKNOWN=0
uint8 TURN_NONE=1
uint8 TURN_LEFT=2
uint8 TURN_RIGHT=3
uint8 turn  # LEFT or RIGHT if the yaw rate exceeds 10 deg/s

float32 shift_x_px  # Horizontal image shift in input pixels; right is positive
float32 shift_y_px  # Vertical image shift; down is positive
float32 expansion   # Relative scale change: 0.02 is 2% larger

bool has_rotation                               # Requires camera_info
geometry_msgs/Quaternion previous_from_current  # Rotation between the optical frames
float32 yaw_deg                                 # In REP 103 body axes; left is positive
float32 pitch_deg                               # Nose down is positive
float32 roll_deg                                # Right side down is positive

float32 confidence  # 0 to 1: the inlier ratio of the tracked corners
