"""Implements `resampling.resample_far` as ONNX layers, for TensorRT."""

from dataclasses import replace

import onnx

from siamese_ros.inference.model import Model
from siamese_ros.inference.resampling import CLIPPING_MARGIN

_GRAPH_TEMPLATE = """<ir_version: 8, opset_import: ["" : 17]>
resampling (
    uint8[{far}] far, float[{grid}] grid,
    float[{curve}] curve, float[{mix}] mix, float[{gain}] gain, float[{spectrum}] spectrum
) => (float[{near}] resampled)
<
    int64[1] batch_axis = {{0}}, int64[1] sum_axis = {{1}}, int64[2] spatial_axes = {{2, 3}},
    float[4] cell = {{1, 1, {cell_px}, {cell_px}}},
    int64[2] start = {{{cell_px}, {cell_px}}}, int64[2] end = {{{bottom}, {right}}},
    float[2] scale = {{{scale}}}, float[2] offset = {{{offset}}},
    int64[4] size = {{1, {far_channels}, {height}, {width}}},
    float black = {{0}}, float white = {{255}}, int64 first = {{0}}, int64 last = {{255}},
    float black_threshold = {{{black_threshold}}}, float white_threshold = {{{white_threshold}}}
> {{
    scaled_grid = Mul(grid, scale)
    unit_grid = Add(scaled_grid, offset)
    grid_planes = Transpose <perm = [2, 0, 1]> (unit_grid)
    grid_batch = Unsqueeze(grid_planes, batch_axis)
    padded_grid = Resize <mode = "linear"> (grid_batch, , cell)
    full_grid = Slice(padded_grid, start, end, spatial_axes)
    points = Transpose <perm = [0, 2, 3, 1]> (full_grid)

    far_values = Cast <to = 1> (far)
    far_planes = Transpose <perm = [2, 0, 1]> (far_values)
    far_batch = Unsqueeze(far_planes, batch_axis)
    sampled = GridSample <mode = "bicubic", padding_mode = "border"> (far_batch, points)
    quantised = Round(sampled)
    clipped = Clip(quantised, black, white)
    levels = Cast <to = 6> (clipped)
    linearised = Gather(curve, levels)
    mix_terms = Unsqueeze(mix, spatial_axes)
    mixed_terms = Mul(mix_terms, linearised)
    mixed = ReduceSum <keepdims = 0> (mixed_terms, sum_axis)
    gain_planes = Transpose <perm = [2, 0, 1]> (gain)
    gain_batch = Unsqueeze(gain_planes, batch_axis)
    full_gain = Resize <mode = "linear"> (gain_batch, , , size)
    corrected = Mul(mixed, full_gain)

    near_values = Cast <to = 1> (near)
    near_planes = Transpose <perm = [2, 0, 1]> (near_values)
    spectrum_terms = Unsqueeze(spectrum, spatial_axes)
    near_terms = Mul(spectrum_terms, near_planes)
    near_sums = ReduceSum <keepdims = 0> (near_terms, sum_axis)
    projected = Clip(near_sums, black, white)

    mix_sums = ReduceSum <keepdims = 0> (mix_terms, sum_axis)
    scales = Mul(mix_sums, full_gain)
    curve_min = Gather(curve, first)
    black_levels = Mul(scales, curve_min)
    underexposed = Less(clipped, black_threshold)
    lower_bounds = Where(underexposed, black_levels, black)
    curve_max = Gather(curve, last)
    white_levels = Mul(scales, curve_max)
    overexposed = Greater(clipped, white_threshold)
    upper_bounds = Where(overexposed, white_levels, white)
    lower_clamped = Max(projected, lower_bounds)
    clamped = Min(lower_clamped, upper_bounds)
    clipping_error = Sub(projected, clamped)
    restored = Add(corrected, clipping_error)
    in_range = Clip(restored, black, white)

    detail = Sub(in_range, projected)
    coloured_batch = Add(near_planes, detail)
    coloured_planes = Squeeze(coloured_batch, batch_axis)
    coloured = Transpose <perm = [1, 2, 0]> (coloured_planes)
    rounded = Round(coloured)
    resampled = Clip(rounded, black, white)
}}"""


def prepend_resampling_layers(model: Model) -> Model:
    """Return `model` with the same inputs, and with the resampling step inside its graph."""
    sizes, far_size = model.sizes, model.get_input_shape("far")[1::-1]
    text = _GRAPH_TEMPLATE.format(
        **{name: ", ".join(map(str, model.get_input_shape(name))) for name in model.inputs},
        **sizes,
        bottom=sizes["cell_px"] + sizes["height"],
        right=sizes["cell_px"] + sizes["width"],
        scale=", ".join(f"{2 / side:.12f}" for side in far_size),
        offset=", ".join(f"{1 / side - 1:.12f}" for side in far_size),
        black_threshold=255 * CLIPPING_MARGIN,
        white_threshold=255 * (1 - CLIPPING_MARGIN),
    )
    prefix, combined = onnx.parser.parse_model(text).graph, onnx.load_from_string(model.onnx)
    graph = combined.graph
    for node in graph.node:
        node.input[:] = ["resampled" if name == "far" else name for name in node.input]
    inputs = [*prefix.input, *(info for info in graph.input if info.name != "far")]
    layers, weights = [*prefix.node, *graph.node], [*prefix.initializer, *graph.initializer]
    graph.CopyFrom(onnx.helper.make_graph(layers, graph.name, inputs, graph.output, weights))
    return replace(model, onnx=combined.SerializeToString(), needs_resampling=False)
