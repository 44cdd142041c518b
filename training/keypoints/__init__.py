"""The keypoint network and its conversion to ONNX."""
