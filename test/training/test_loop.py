from dataclasses import replace

import numpy as np
import pytest
import torch

from siamese_ros.errors import InputError
from training.loop import RunConfig, Task, train_task


class LinearTask(Task):
    failure_step = None

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(3, 1), *[lambda rng: rng.random(3, np.float32)] * 2)

    def compute_losses(self, batch):
        if self.global_step == self.failure_step:
            raise RuntimeError("injected failure")
        return {"error": ((self.network(batch)[:, 0] - batch.sum(1)) ** 2).mean()}


def test_train_task_resumes_interrupted_run_to_same_weights(tmp_path):
    config = RunConfig(tmp_path / "interrupted", step_count=250, batch_size=4)
    reference, interrupted, resumed = LinearTask(), LinearTask(), LinearTask()
    train_task(reference, replace(config, output_directory=tmp_path / "reference"), {})
    interrupted.failure_step, resumed.failure_step = 150, 50
    with pytest.raises(RuntimeError, match="injected failure"):
        train_task(interrupted, config, {})
    train_task(resumed, config, {})
    torch.testing.assert_close(resumed.network.weight, reference.network.weight)
    assert not torch.allclose(reference.network.weight, LinearTask().network.weight, atol=0.1)
    with pytest.raises(InputError, match="different options"):
        train_task(LinearTask(), replace(config, seed=1), {})


def test_train_task_with_workers_shares_data_without_pickling(tmp_path):
    serial, parallel = LinearTask(), LinearTask()  # their lambda samplers cannot be pickled
    train_task(serial, RunConfig(tmp_path / "serial", 120, 4), {})
    train_task(parallel, RunConfig(tmp_path / "parallel", 120, 4, worker_count=2), {})
    torch.testing.assert_close(parallel.network.weight, serial.network.weight)
    assert not torch.allclose(parallel.network.weight, LinearTask().network.weight, atol=0.05)
