"""The scripts in `inference/`, and the examples in the docs, run as a user would run them."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from probgen.cli.commands import main

ROOT = Path(__file__).parents[1]


def run_script(name, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "inference" / name), run_name="__main__")


@pytest.mark.parametrize(
    "line",
    [
        "train_vae.py",
        "train_conditional_vae.py",
        "train_diffusion.py",
        "train_diffusion.py --chain",
    ],
)
def test_a_training_script_reports_a_bound(line, monkeypatch, capsys):
    name, *arguments = line.split()
    run_script(name, [*arguments, "--steps", "5", "--device", "cpu"], monkeypatch)
    assert re.search(r"held-out bound: -\d+\.\d+ ± \d", capsys.readouterr().out)


# The runs are cut short, and the priors hardly trained.
@pytest.mark.filterwarnings("ignore:The (run has not converged|data lie far outside)")
@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("recover_demand.py --days 1", r"Gaussian +error \d+ .* cover \d+%"),
        ("recover_growth.py", r"Gaussian +error \d.* cover \d+%.*\n.*noise \d.*\n +converged [01]"),
        ("map_disease.py", r"means differ by \d"),
        ("replace_process.py --curves 200", r"means differ from the exact ones by \d"),
    ],
)
def test_a_worked_model_reports_and_draws(line, printed, tmp_path, monkeypatch, capsys):
    name, *arguments = line.split()
    quick = [
        "--steps",
        "5",
        "--draws",
        "20",
        "--max-seconds",
        "1",
        "--out",
        str(tmp_path / "a.png"),
    ]
    run_script(name, arguments + quick, monkeypatch)
    assert re.search(printed, capsys.readouterr().out)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_walk_prints_one_bound_six_times(monkeypatch, capsys):
    run_script("elbo_to_noise_loss.py", ["--steps", "50"], monkeypatch)
    found = re.findall(r"(-?\d+\.\d+) ± (\d+\.\d+)", capsys.readouterr().out)
    (first, first_error), *others = [(float(value), float(error)) for value, error in found[:-1]]
    assert len(others) == 5
    assert all(abs(v - first) < 5 * (e**2 + first_error**2) ** 0.5 for v, e in others)


def test_the_demo_prints_bits_and_draws_its_picture(tmp_path, monkeypatch, capsys):
    run_script("demo.py", ["--steps", "4", "--out", str(tmp_path / "demo.png")], monkeypatch)
    assert re.search(r"VAE +\d.*\n +DDPM +\d", capsys.readouterr().out)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "example"}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for line in re.findall(r"^probgen (.*)", code, re.MULTILINE):
            result = CliRunner().invoke(main, shlex.split(line, comments=True))
            assert result.exit_code == 0, result.output
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"`[^`]*`", "code", text)):
        assert (page.parent / link).exists(), link
