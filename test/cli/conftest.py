import pytest


@pytest.fixture
def disable_plots(monkeypatch):
    """Skip the report's plots, which dominate the run time of a short sequence."""
    monkeypatch.setattr("siamese_ros.evaluation.reports.plots.plot_session", lambda _: {})
