"""The keyframe database and its file format."""
