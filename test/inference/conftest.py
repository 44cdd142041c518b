import pytest

from test.inference.fake_driver import compile_driver, run_scenario, start_worker


@pytest.fixture(scope="package")
def fake_driver_worker(tmp_path_factory):
    pytest.importorskip("cuda.bindings", reason="needs the gpu extra")
    with start_worker(compile_driver(tmp_path_factory.mktemp("driver"))) as pool:
        yield pool


@pytest.fixture
def run_on_fake_driver(fake_driver_worker, tmp_path):
    """Return a function that runs `scenario(monkeypatch, ...)` and returns its logged warnings."""

    def submit_scenario(scenario, *arguments):
        future = fake_driver_worker.submit(run_scenario, scenario, tmp_path, *arguments)
        return future.result(timeout=120)

    return submit_scenario
