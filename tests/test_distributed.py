"""Two CPU processes on loopback, under torchrun. Run as a script, this file is their program."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import probgen
from probgen.cli.commands import main
from probgen.training import checkpoint
from probgen.training.optimizer import Optimizer
from tests.helpers import fit, mixed_frame, weights

X = 5 + torch.randn(200, 3, generator=torch.Generator().manual_seed(0)).exp()


def launch(job, folder):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    line = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __name__, job, folder]
    return subprocess.run(line, capture_output=True, text=True, timeout=300)


class Sharp(torch.nn.Linear):
    """An encoder with no spread to speak of, so that a gradient does not depend on the noise."""

    def forward(self, x):
        return super().forward(x), torch.full((len(x), 2), -60.0)


def first_gradient(**options):
    seen, prepare = [], Optimizer.prepare

    def spy(optimizer, rows, rate):
        prepare(optimizer, rows, rate)
        seen.append((optimizer.gradient.clone(), rows))

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimizer, "prepare", spy)
        fit(probgen.VAE((3,), 2, encoder=Sharp(3, 2)), X, steps=1, batch_size=7, seed=0, **options)
    return seen[0]


def diffusion(**options):
    model = probgen.DDPM((3,), width=8, seed=0)
    fit(model, X, steps=40, seed=0, **options)
    return weights(model)


def together(rank):
    found = {"gradient": first_gradient(), "unbroken": diffusion()}
    found["resumed"] = diffusion(checkpoint="run")
    torch.manual_seed(rank)
    for name, data in (("own rows", X[: 100 + 50 * rank] + rank), ("loader", DataLoader(X, 16))):
        model = probgen.VAE((3,), width=8)
        steps = fit(model, data, max_seconds=0.2 + rank).steps
        found[name] = (steps, model.sample(5, seed=0))
    with pytest.raises(ValueError, match="different models"):
        fit(probgen.VAE((3,), width=8 + rank), X, steps=1)
    found["alone"] = first_gradient(distributed=False)
    torch.save(found, f"{rank}.pt")
    for line in (
        "fit in.csv --out model --model vae --steps 5",
        "sample model -n 9 --out drawn.csv --seed 0",
        "score model in.csv --out scores.csv",
        "impute model in.csv --out filled.csv",
    ):
        main(line.split(), standalone_mode=False)
        torch.distributed.barrier()


def killed(rank):
    step, checkpoint.SECONDS_BETWEEN, checkpoint.MAX_TIME_SHARE = Optimizer.prepare, 0, 100

    def fatal(optimizer, *args):
        if rank == 1 and optimizer.updates == 21:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(optimizer, *args)

    Optimizer.prepare = fatal
    diffusion(checkpoint="run")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    mixed_frame(31)[["change", "colour"]].assign(n=range(0, 62, 2)).to_csv(
        folder / "in.csv", index=False
    )
    assert launch("killed", folder).returncode != 0
    assert (folder / "run" / "checkpoint.safetensors").exists()
    result = launch("together", folder)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout, *(torch.load(folder / f"{rank}.pt") for rank in (0, 1))


def test_the_gradient_is_one_processs_on_the_joined_batch(job):
    (gradient, rows), (_, others), (alone, all_rows) = (
        job[2]["gradient"],
        job[3]["gradient"],
        job[2]["alone"],
    )
    assert (rows, others, all_rows) == (3, 4, 7)
    assert torch.allclose(gradient, alone, rtol=1e-4, atol=1e-4)


def test_a_killed_worker_resumes_to_the_unbroken_run(job):
    for found in job[2:]:
        assert torch.equal(found["resumed"], job[2]["unbroken"])


@pytest.mark.parametrize("name", ["own rows", "loader"])
def test_all_ranks_stop_together_with_one_model(job, name):
    (steps, drawn), (other_steps, other) = job[2][name], job[3][name]
    assert steps == other_steps
    assert torch.equal(drawn, other)


def test_the_commands_shard_and_write_once(job):
    folder, printed = job[:2]
    assert printed.count("Trained a VAE") == printed.count("Wrote 9 rows") == 1
    assert pd.read_csv(folder / "drawn.csv").change.nunique() == 9
    rows, scores = pd.read_csv(folder / "in.csv"), pd.read_csv(folder / "scores.csv")
    alone = probgen.load(folder / "model").log_likelihood(rows)
    error = (scores.stderr**2 + alone.stderr.numpy() ** 2) ** 0.5
    assert ((scores.log_likelihood - alone.value.numpy()).abs() < 5 * error).all()
    assert pd.read_csv(folder / "filled.csv").n.equals(rows.n)


if __name__ == "__main__":
    os.chdir(Path(sys.argv[2]))
    globals()[sys.argv[1]](int(os.environ["RANK"]))
