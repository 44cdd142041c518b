"""Ego-motion estimation between consecutive frames."""
