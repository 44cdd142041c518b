"""Identification of the time, position and quaternion columns of a pose file."""

import re

from siamese_ros.errors import InputError
from siamese_ros.io.tables import Table

_COMPONENTS = ("x", "y", "z", "qx", "qy", "qz", "qw")
_METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_UNIT_SUFFIX = re.compile(f"_({'|'.join(_METRES_PER_UNIT)})$")
# These match e.g. qw, q_RS_w, pose.orientation.w and tx, p_RS_R_x, position.x, but no velocities.
_ROTATION = re.compile(r"(?:^|_)(?:q|quat[a-z]*|ori[a-z]*|rot[a-z]*)(?:_\w*_|_)?([xyzw])$|^(w)$")
_POSITION = re.compile(r"(?:^|_)(?:p|t|pos[a-z]*|trans[a-z]*)(?:_\w*_|_)?([xyz])$|^([xyz])$")


def _parse_component(column_name: str) -> str:
    """Return the pose component that `column_name` denotes, or an empty string."""
    column_name = _UNIT_SUFFIX.sub("", column_name)
    if match := _ROTATION.search(column_name):
        return f"q{match[1] or match[2]}"
    if match := _POSITION.search(column_name):
        return match[1] or match[2]
    return ""


def is_matrix_table(table: Table) -> bool:
    """Return whether the rows of `table` are 3x4 matrices, as in the KITTI format."""
    return table.column_count == 12 and "qw" not in map(_parse_component, table.header)


def find_pose_columns(table: Table) -> tuple[int, list[int], list[float]]:
    """Return the time column, the columns of x y z qx qy qz qw, and their scale factors."""
    header = table.header
    components = [_parse_component(name) for name in header]
    if not any(components):
        table.check_column_count(8, 12)
        if any(re.search(r"q_?w\W+q_?x", line, re.IGNORECASE) for line in table.preamble):
            raise InputError(f"{table.path} lists qw first, but has no header with 8 column names")
        return 0, list(range(1, 8)), [1.0] * 7
    if ambiguous := [name for name in _COMPONENTS if components.count(name) != 1]:
        raise InputError(
            f"{table.path}: the header has no unique column for {', '.join(ambiguous)}; "
            f"name the columns time {' '.join(_COMPONENTS)}, in file order"
        )
    columns = [components.index(name) for name in _COMPONENTS]
    remaining = [column for column in range(table.column_count) if column not in columns]
    time_column = remaining[0] if len(remaining) == 1 else table.find_time_column()
    if time_column is None:
        raise InputError(f"{table.path}: the header has no time column")
    units = (_UNIT_SUFFIX.search(header[column]) for column in columns)
    return time_column, columns, [_METRES_PER_UNIT[unit[1]] if unit else 1.0 for unit in units]
