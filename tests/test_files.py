import functools
import json
import operator
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import probgen
from probgen.api.loading import describe
from probgen.storage import files, migrations
from tests import released
from tests.helpers import FAMILIES, fit, small, weights

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def saved(tmp_path):
    small("VAE", torch.randn(10, 2), width=2).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["table", "images"])
def test_a_loaded_model_is_the_saved_one(family, kind, tmp_path):
    if kind == "table":
        x = pd.DataFrame({"t": 1.7e9 + np.arange(20), "größe": np.arange(20) % 3, 5: 0.1})
        context = pd.DataFrame({"dose": np.linspace(0, 900, 20)})
        model = small(family, x, context).double()
    else:
        x, context = torch.randint(5, (20, 2, 9, 8)), torch.arange(20) % 3
        model = small(family, x, context, likelihood="discretized", levels=5, width=4)
    model.save(tmp_path / "model")
    loaded = probgen.load(tmp_path / "model")
    assert (type(loaded), loaded.options) == (type(model), model.options)
    first, second = (m.sample(20, context, seed=0) for m in (model, loaded))
    assert first.equal(second) if kind == "images" else first.equals(second)
    assert torch.equal(*(m.elbo(x, context, seed=0).value for m in (model, loaded)))


class Tied(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.steps = nn.Embedding(1001, width)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight

    def forward(self, x_t, t):
        return self.second(self.first(x_t + self.steps(t)))


def test_a_model_with_the_users_network_loads_when_it_is_passed(tmp_path):
    x, path = 50 + torch.randn(40, 2), tmp_path / "model"
    ddpm = probgen.DDPM((2,), network=Tied(), whole_steps=True, prediction="velocity")
    fit(ddpm, x, steps=3)
    ddpm.save(path)
    loaded = probgen.load(path, network=Tied())
    assert torch.equal(loaded.sample(3, seed=0), ddpm.sample(3, seed=0))

    with pytest.raises(ValueError, match=r"your own network.*load\(path, network=\.\.\.\)"):
        probgen.load(path)
    wrong = Tied(width=3)
    before = weights(wrong)
    with pytest.raises(ValueError, match="does not match"):
        probgen.load(path, network=wrong)
    assert torch.equal(weights(wrong), before)


def test_saving_between_fits_changes_nothing(tmp_path):
    x, found = torch.randn(50, 2), []
    for save in (False, True):
        model = probgen.DDPM((2,), width=8, seed=0)
        for seed in (0, 1):
            if save:
                model.save(tmp_path / "model")
            fit(model, x, steps=5, seed=seed)
        found.append(weights(model))
    assert torch.equal(*found)


def test_damage_anywhere_is_refused_or_harmless(saved):
    whole, expected = saved.read_bytes(), probgen.load(saved).sample(2, seed=0)
    versions = [whole[:cut] for cut in (0, 7, 100, len(whole) - 1)] + [whole + b"!", b"a,b\n1,2\n"]
    versions += [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    refusals = []
    for damaged in versions:
        saved.write_bytes(damaged)
        try:
            assert torch.equal(probgen.load(saved).sample(2, seed=0), expected)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 0.99 * len(versions)
    assert all(str(saved) in message for message in refusals)


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 3, 10**9, 10**30, 0.5, float("nan"), "", "x", "DDPM"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("x"), inner),
    max_leaves=3,
)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("v2-*")))
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_a_forged_description_loads_or_gets_one_clear_error(tmp_path_factory, name, data):
    contents, tensors = files.read(STORED / name, "model")
    *parents, key = data.draw(st.sampled_from(list(places(contents))[1:]))
    functools.reduce(operator.getitem, parents, contents)[key] = data.draw(JUNK)
    path = tmp_path_factory.getbasetemp() / "forged"
    files.write(path, "model", contents, tensors)  # With a checksum that fits.
    for open_it in (probgen.load, describe):
        try:
            open_it(path)
        except ValueError as error:
            assert str(path) in str(error)  # noqa: PT017


@pytest.mark.parametrize("claim", [{"width": 30_000}, {"depth": 10**9}, {"shape": [10**7]}])
def test_sizes_that_a_file_only_claims_are_never_built(saved, claim):
    contents, tensors = files.read(saved, "model")
    files.write(saved, "model", contents | {"options": contents["options"] | claim}, tensors)
    with pytest.raises(ValueError, match=r"larger networks than it holds|its shape"):
        probgen.load(saved)


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    tensors, other = load_file(saved), tmp_path / "other"
    save_file(tensors, other)
    with pytest.raises(ValueError, match="no probgen model"):
        probgen.load(other)
    with safe_open(saved, "pt") as file:
        description = json.loads(file.metadata()["probgen"])
    save_file(tensors, other, {"probgen": json.dumps(description | {"format_version": 99})})
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        probgen.load(other)
    fit(probgen.VAE((2,)), torch.randn(20, 2), steps=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="holds a checkpoint"):
        probgen.load(tmp_path / "checkpoint.safetensors")
    with pytest.raises(FileNotFoundError, match="no file"):
        probgen.load(tmp_path / "absent")


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        probgen.VAE((3,)).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_over_a_file_keeps_its_permissions_and_links(saved):
    link = saved.with_name("link")
    link.symlink_to(saved)
    saved.chmod(0o600)
    probgen.VAE((3,)).save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert probgen.load(saved).shape == (3,)


@pytest.mark.parametrize("name", json.loads((STORED / "expected.json").read_text()))
def test_stored_models_keep_opening_as_the_same_distribution(name):
    case = json.loads((STORED / "expected.json").read_text())[name]
    rows = [pd.DataFrame(v) if isinstance(v, dict) else v for v in (case["x"], case["context"])]
    estimate = probgen.load(STORED / name).elbo(*rows, samples=4000)
    error = (estimate.stderr**2 + torch.tensor(case["stderr"]) ** 2).sqrt()
    assert ((estimate.value - torch.tensor(case["value"])).abs() < 5 * error).all()


@pytest.mark.parametrize(
    "path", sorted(released.FOLDER.glob("*.safetensors")), ids=lambda p: p.stem
)
def test_stored_default_models_keep_their_draws_scores_imputations_and_priors(path):
    found = released.observe(probgen.load(path), path.stem.rpartition("-")[2])
    for call, (values, errors) in json.loads(path.with_suffix(".json").read_text()).items():
        now, _ = found[call]
        # Only the stored error counts, so that a noisier estimate cannot excuse itself.
        assert (abs(now - values) <= 5 * 2**0.5 * np.array(errors) + 1e-4 * abs(now)).all(), call


@pytest.mark.parametrize("family", FAMILIES)
def test_an_untrained_model_trains_the_same_after_saving_and_loading(family, tmp_path):
    x = torch.randn(200, 2).cumsum(1).exp()
    model = getattr(probgen, family).from_data(x)
    model.save(tmp_path / "model")
    twins = [model, probgen.load(tmp_path / "model")]
    for twin in twins:
        fit(twin, x, steps=5, seed=0)
    assert torch.equal(*(twin.sample(5, seed=0) for twin in twins))


@pytest.mark.parametrize("path", sorted(STORED.glob("v[12]-ddpm*")), ids=lambda p: p.stem)
def test_a_migration_changes_nothing_that_it_is_given_and_loses_nothing(path):
    contents, tensors = files.read(path, "model")
    before = files.digest(json.dumps(contents), tensors)
    new_contents, new_tensors = migrations.migrated(contents, tensors)
    assert files.digest(json.dumps(contents), tensors) == before
    for key, before in contents.items():
        assert new_contents[key] == (
            before | {"group": None} if "table" in key and before else before
        )
    assert set(map(id, tensors.values())) <= set(map(id, new_tensors.values()))
