"""Synthetic keypoints with random descriptors."""

import numpy as np

from siamese_ros.mapping.landmarks import DESCRIPTOR_LENGTH, Keypoints

IMAGE_SIZE = (480, 270)


def make_keypoints(rng, count):
    descriptors = rng.standard_normal((count, DESCRIPTOR_LENGTH), np.float32)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    points = np.float32(rng.uniform(0, IMAGE_SIZE, (count, 2)))
    return Keypoints(IMAGE_SIZE, points, descriptors, np.zeros(count, np.float32))


def select_keypoints(keypoints, indices):
    arrays = keypoints.points, keypoints.descriptors, keypoints.depths_m
    return Keypoints(keypoints.size, *(array[indices] for array in arrays))
