import numpy as np
import pytest

from siamese_ros.evaluation.metrics import LabelledSession
from siamese_ros.evaluation.replay import FrameRecord, ReplayLog
from siamese_ros.evaluation.reports.plots import plot_session


@pytest.mark.parametrize(("frame_count", "point_count"), [(500, 500), (20_050, 100)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_plot_session_binning_preserves_peak_and_gap(frame_count, point_count):
    values = {"latency_ms": 5.0, "similarity": 0.9, "yaw_pitch_roll_deg": (1.0, 0, 0), "score": 0.1}
    entries = [FrameRecord(index, stamp_ns=index, **values) for index in range(frame_count)]
    entries[:250] = [FrameRecord(index, stamp_ns=None) for index in range(250)]
    entries[-1] = FrameRecord(frame_count - 1, stamp_ns=frame_count, latency_ms=80.0, score=0.95)
    figures = plot_session(LabelledSession(ReplayLog(0, entries), None))
    for title, line_index, expected_peak in (
        ("Similarity and loop score", 1, 0.95),
        ("Yaw", 0, 1),
        ("Latency", -1, 80),
    ):
        x, y = figures[title].axes[0].lines[line_index].get_data()
        assert (len(y), np.nanmax(y)) == (point_count, expected_peak)
        assert np.isnan(y[0])
        assert 0.99 * frame_count < x[-1] < frame_count
