"""`learn`, and the command that uses it."""

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from scipy import stats

import probgen
from probgen.api import learning
from probgen.cli.commands import main
from probgen.training.run import Run
from tests.helpers import mixed_frame


def learn(*args, **options):
    return probgen.learn(*args, **{"progress": False, "device": "cpu", "seed": 0} | options)


def two_lumps(n):
    return torch.randn(n, 2) + 6 * torch.randint(2, (n, 1))


def test_a_small_table_gets_a_mixture_and_a_true_account_of_it(tmp_path):
    model = learn(two_lumps(400))
    table, fresh = model.selection, two_lumps(4000)
    assert (model.family, list(table.index)) == ("Mixture", ["Mixture", "Gaussian"])
    assert table.note.tolist() == ["chosen", ""]
    gaussian = stats.multivariate_normal([3, 3], 9 + np.eye(2)).logpdf(fresh).mean()
    score, row = model.log_likelihood(fresh).value.mean().item(), table.loc["Mixture"]
    assert score == pytest.approx(-2 * stats.norm.entropy() - np.log(2), abs=0.1)
    assert max(row.stderr, row.over_gaussian_stderr) < 0.2
    assert row.log_likelihood == pytest.approx(score, abs=4 * row.stderr)
    assert row.over_gaussian == pytest.approx(score - gaussian, abs=4 * row.over_gaussian_stderr)
    model.save(tmp_path / "model")
    assert probgen.load(tmp_path / "model").selection.equals(table)


def test_networks_that_cannot_win_are_dropped_early_and_a_seed_repeats():
    x = two_lumps(1000)
    table = learn(x).selection
    assert table.index[0] == "Mixture"
    assert table.note["DDPM"].startswith("dropped at step")
    assert table.note["VAE"].startswith("dropped at step")
    assert max(int(table.note[name].split()[-1]) for name in ("DDPM", "VAE")) < 1500
    assert table.equals(learn(x).selection)


def test_a_network_that_does_better_is_returned(monkeypatch):
    monkeypatch.setattr("probgen.tabular.stacking.SIZES", (1,))
    monkeypatch.setattr(learning._Contest, "networks", lambda _: [probgen.VAE])
    a = torch.randn(3000)
    model = learn(torch.stack([a, a.square() + 0.1 * torch.randn(3000)], 1))
    assert model.family == model.selection.index[0] == "VAE"
    a, b = model.sample(2000).T
    assert (b - a.square()).abs().median() < 0.15


def test_its_errors_count_groups_and_not_rows():
    patient = np.arange(100).repeat(4)
    x = torch.randn(100, 3)[patient] + 0.01 * torch.randn(400, 3)
    row = learn(x, groups=patient).selection.loc["Gaussian"]
    # A standard normal row's log density has the variance 3 / 2, and 20 patients are held out.
    assert row.stderr == pytest.approx((1.5 / 20) ** 0.5, rel=0.4)


def test_it_takes_a_mixed_table_with_a_context_weights_and_types():
    frame = mixed_frame(200)
    options = {"weights": 1 + 3 * frame.member, "types": {"visits": "real"}}
    model = learn(frame.drop(columns="grade"), frame[["grade"]], **options)
    assert model.selection.iloc[:, :4].notna().all(axis=None)
    weighted = np.average(frame.member, weights=options["weights"])
    assert model.sample(2000, frame.grade[:200].repeat(10)).member.mean() == pytest.approx(
        weighted, abs=0.06
    )


def test_images_get_networks_only():
    images = torch.randint(2, (120, 1, 4, 4))
    model = learn(images, likelihood="bernoulli", max_seconds=2)
    assert list(model.selection.index) == ["VAE"]
    assert model.sample(2).shape == (2, 1, 4, 4)


@pytest.mark.parametrize(("rows", "groups"), [(9, None), (50, [0] * 50)])
def test_rows_that_cannot_be_split_are_refused(rows, groups):
    with pytest.raises(ValueError, match="cannot hold out"):
        learn(torch.randn(rows, 2), groups=groups)


def test_the_command_learns_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(two_lumps(100).double().numpy(), columns=["a", "b"])
    frame.to_csv("in.csv", index=False)
    for line, printed in (
        ("fit in.csv --out model --seed 0", "over_gaussian"),
        ("score model in.csv", "(exact)"),
        ("info model", "Mixture"),
        ("plot samples model in.csv --out a.png", ""),
        ("fit in.csv --out other --steps 2", "Trained a DDPM for 2 steps"),
        ("fit in.csv --out other --model mixture", "Trained a Mixture, "),
    ):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert (result.exit_code, printed in result.output) == (0, True), result.output
    assert probgen.load("model").sample(5, seed=0).equals(learn(frame).sample(5, seed=0))


def test_ctrl_c_keeps_the_best_so_far_beside_an_earlier_model(tmp_path, monkeypatch):
    def interrupted(run, step, take=Run.take):
        if run.history.steps == 10:
            raise KeyboardInterrupt
        take(run, step)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Run, "take", interrupted)
    np.save("in.npy", two_lumps(600).numpy())
    probgen.VAE((2,)).save("model")
    assert CliRunner().invoke(main, "fit in.npy --out model").exit_code == 1
    assert probgen.load("model").family == "VAE"
    notes = probgen.load("model.interrupted").selection.note
    assert "interrupted at step 10" in notes["DDPM"]
    assert notes["VAE"].startswith("not tried")


@pytest.mark.parametrize(("margin", "goes_on"), [(1, False), (-100, True)])
def test_a_diffusion_of_intervals_goes_on_only_if_its_score_is_ahead(margin, goes_on, monkeypatch):
    settings = {"MIN_STEPS": 0, "DOUBLINGS": 0, "MARGIN": margin, "PROBATION_SCORED": 8}
    for name, value in (settings | {"ROWS_PER_STEP": 1, "PROBATION": 0.01}).items():
        monkeypatch.setattr(learning, name, value)
    monkeypatch.setattr(learning._Contest, "networks", lambda self: [probgen.DDPM])
    monkeypatch.setattr(Run, "converged", property(lambda run: run.history.steps >= 40))
    rows = (20 * torch.randn(600, 2)).round().long()
    note = probgen.learn(rows, progress=False).selection.note["DDPM"]
    assert ("dropped" not in note) == goes_on
