# docs/parameters.md lists every parameter.
/**:
  ros__parameters:
    backend: auto       # or tensorrt, onnxruntime
    reliability: auto   # `reliable` drops no pair, for replaying bags
    tolerance_ms: 20.0  # maximum difference between the timestamps of a pair
    align: true         # false only for cameras that are already registered
