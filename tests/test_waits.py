"""No step of training or of a sampler waits for the device. A simulated one counts the waits."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from probgen.training.step import Step
from tests.helpers import fit
from tests.steps import FITS, SAMPLERS


def check_that_waits_are_seen(device):
    x = torch.ones(3, device="other")
    for wait in (
        lambda: x.sum().item(),
        lambda: bool(x.any()),
        x.tolist,
        x.nonzero,
        x.cpu,
        lambda: x[x > 0],
        lambda: torch.ones(3).to("other"),
        lambda: torch.tensor([1.0], device="other"),
    ):
        device.waits.clear()
        wait()
        assert device.waits


def check_training(device):
    for name, make in FITS.items():
        (model, arguments), seen, usual = make(), [], Step.__call__

        def watched(*args, name=name, seen=seen, usual=usual):
            device.waits.clear()
            device.shapes.clear()
            loss = usual(*args)
            assert not device.waits, (name, device.waits)
            seen.append(device.shapes[:])
            return loss

        with patch.object(Step, "__call__", watched):
            fit(model, **arguments, steps=7, device="other")
        # The first step also shuffles, and every fourth averages the weights.
        assert len(seen[1]) > 20, name
        assert seen[1] == seen[2] == seen[4] == seen[6], name


def check_sampling(device):
    for name, make in SAMPLERS.items():
        (model, sample), counts = make(), []
        model.to("other")
        for steps in (3, 9):
            device.waits.clear()
            sample(steps=steps)
            counts.append(len(device.waits))
        assert counts[0] == counts[1], (name, counts)


@pytest.mark.parametrize("check", ["check_training", "check_sampling"])
def test_no_step_waits_for_the_device(check):
    result = subprocess.run([sys.executable, "-m", __name__, check], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    from tests import other_device

    torch.manual_seed(0)
    with other_device.Simulated():
        check_that_waits_are_seen(other_device)
        globals()[sys.argv[1]](other_device)
