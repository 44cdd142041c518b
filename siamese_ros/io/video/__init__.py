"""Decoding of video files and video topics."""
