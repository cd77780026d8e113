"""Every feature away from the CPU: on CUDA if there is one, and always on a simulated device."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader, TensorDataset

import probgen
from probgen.maths import precision
from tests.helpers import (
    FAMILIES,
    assert_mean,
    fit,
    linear_vae,
    mixed_frame,
    needs_cuda,
    small,
    weights,
)

CASES = [(family, kind) for family in FAMILIES for kind in ("table", "images")]


def example(family, kind):
    if kind == "table":
        x = torch.cat([1.7e9 + torch.randn(20, 2).double(), torch.ones(20, 1)], 1)
        context, options = torch.randn(20, 2), {} if family == "DDPM" else {"scale": 0.5}
    else:
        x, context = torch.randint(5, (20, 1, 8, 8)), torch.arange(20) % 2
        options = {"likelihood": "discretized", "levels": 5}
        options |= {"clip": True} if family == "DDPM" else {}
    return small(family, x, context, width=4, timesteps=3, **options), x, context


def use_every_feature(family, kind, device, folder):
    model, x, context = example(family, kind)
    on_cpu = model.elbo(x, context, samples=16)
    model.to(device)
    device = model.like.device
    there = model.elbo(x.to(device), context.to(device), samples=16)
    assert_mean(there.value.cpu() - on_cpu.value, 0)

    results = [there.stderr, *there.terms.values(), model.elbo(x, context, samples=2).value]
    results += [model.sample(2, context[0], mean=mean, seed=0) for mean in (False, True)]
    results += [model.model(None, context), model.prior("x", context[:2])]
    holed = x[:2].double().flatten(1).index_fill(1, torch.tensor([0]), torch.nan).view_as(x[:2])
    if (family, kind) != ("DDPM", "table"):  # `use_a_mixed_table` has that.
        results.append(model.impute(holed.to(device), context[:2], draws=2))
    results.append(model.log_likelihood(x[:2], context[:2], samples=8).stderr)
    pairs = [(model.model, model.guide)]
    if family == "DDPM":
        pairs.append((model.step_model, model.step_guide))
        noise, t = torch.randn(x.shape).to(device), torch.full((20,), 2)
        results += [
            model.forward_guide(x, context),
            model.sample(2, context[0], steps=2, trajectory=True),
            *(model.sample(2, context[0], sampler=name) for name in ("ddim", "ode")),
            model.step_kl(x, t, noise, context),
            model.noise_loss(x, 1, noise, context),
            model.loss_weight(2),
            model.predict_noise(noise, 1.5, context),
            model.reverse(noise, t, context).sample(),
            model.schedule.transition(noise, 0, t).sample(),
            model.schedule.bridge(noise, noise, 1, t).sample(),
        ]
    else:
        results.append(model.decode(torch.zeros(20, model.latent_dims[0]), context).mean)
        model.encode(x, context)
    assert {result.device for result in results} == {device}

    for pair in pairs:
        for elbo in (Trace_ELBO(), TraceMeanField_ELBO(num_particles=2, vectorize_particles=True)):
            before = weights(model)
            SVI(*pair, pyro.optim.Adam({}), elbo).step(x.to(device), context.to(device), size=50)
            assert not torch.equal(weights(model), before)

    for options in (
        {"data": x, "context": context, "checkpoint": folder, "steps": 1},
        {"data": x, "context": context, "checkpoint": folder},
        {"data": x.to(device), "context": context, "transform": lambda rows: rows},
        {"data": x, "context": context, "loss": Trace_ELBO()},
        {"data": DataLoader(TensorDataset(x, context), 4)},
    ):
        before = weights(model)
        fit(model, **{"steps": 2, "device": device} | options)
        assert not torch.equal(weights(model), before)

    model.save(Path(folder) / "model")
    assert torch.equal(weights(probgen.load(Path(folder) / "model")), weights(model))
    assert (
        probgen.load(Path(folder) / "model", device=device).sample(1, context[0]).device == device
    )

    if family == "DDPM":
        model.refit_variances(x, context)
        assert model.sample(1, context[0], guidance=2).device == device

    options = {"variance": "learned"} if family == "DDPM" else {}
    fresh, rows = getattr(probgen, family)((2,), width=4, **options).to(device), torch.randn(300, 2)
    rows = 100 + (rows / 2).exp()
    fit(fresh, rows, steps=1, device=device, objective="hybrid" if options else "iwae")
    assert fresh.log_likelihood(rows[:2]).value.device == device
    assert (
        fresh.sample(2, **{"steps": 2} if family == "DDPM" else {}).cpu() - 100
    ).abs().max() < 20


def use_a_mixed_table(family, device):
    frame = mixed_frame(40)[["change", "claim", "share", "colour"]]
    model = small(family, frame, timesteps=200, width=4).to(device)
    fit(model, frame, steps=2, device=device)
    holed = frame[frame.isna().any(axis=1)][:2]
    for score in (model.elbo, model.log_likelihood):
        assert score(holed, samples=16).value.device == model.like.device
    assert model.impute(holed, draws=1)[0].notna().all(axis=None)
    assert model.sample(2).shape == (2, 4)
    Trace_ELBO().loss(model.model, model.guide, frame.dropna())


def use_a_mixture(device):
    frame = mixed_frame(60)
    rows, given = frame[["change", "claim", "colour"]], frame[["member", "share"]]
    for context in (None, given):
        model = probgen.Mixture.from_data(rows, context).to(device)
        fit(model, rows, context, device=device)
        for score in (model.elbo, model.log_likelihood):
            assert score(rows, context).value.device == model.like.device
        assert model.impute(rows, context, draws=1)[0].notna().all(axis=None)
        assert model.sample(60, context).shape == (60, 3)
        whole = rows.notna().all(axis=1)
        own = None if context is None else context[whole]
        Trace_ELBO().loss(model.model, model.guide, rows[whole], own)
        assert model.prior("x", own).device == model.like.device


def use_a_posterior(device):
    prior, y = linear_vae().to(device), torch.tensor([3.0]).to(device)

    def model():
        pyro.sample("y", pyro.distributions.Normal(prior.prior("x"), 1).to_event(1), obs=y)

    def grouped():
        shared = pyro.sample("shared", pyro.distributions.Normal(0 * y[0], 1))
        with pyro.plate("unit", 4):
            sign = 2 * pyro.sample("label", pyro.distributions.Bernoulli(0.5 + 0 * y[0])) - 1
            x = prior.prior("x")[..., 0]
            pyro.sample("y", pyro.distributions.Normal(x + 0 * sign * shared, 1), obs=y.expand(4))

    for each, method in ((model, "hmc"), (model, "smc"), (grouped, "auto")):
        found = probgen.posterior(each, draws=250, method=method, progress=False, seed=0).posterior
        assert_mean(found["x"].values.reshape(40, -1).mean(1), 2)
        assert found.attrs["evidence_reliable"]


def use_plain_numbers(device):
    """m ~ N(0, 1), x ~ N(0, 2) and y ~ N(m + x, 1), so that given y = 4, m ~ N(1, 3 / 4)."""
    normal, y = pyro.distributions.Normal, torch.tensor([4.0], dtype=torch.float64)

    def model(prior, y):
        m = pyro.sample("m", normal(0.0, 1.0))
        pyro.sample("y", normal(m + prior.prior("x"), 1.0).to_event(1), obs=y)

    def through_numpy(prior, y):
        m = torch.tensor(pyro.sample("m", normal(0.0, 1.0)).cpu().numpy())
        pyro.sample("y", normal(m + prior.prior("x"), 1.0).to_event(1), obs=y)

    here, there = linear_vae(), linear_vae().to(device)
    for prior, data in ((there, y.to(device)), (there, y), (here, y.to(device))):
        found = probgen.posterior(model, prior, data, draws=250, progress=False, seed=0)
        assert_mean(found.posterior["m"].values.reshape(40, -1).mean(1), 1)
        assert found.observed_data["y"].dtype == "float64"
        attrs = found.posterior.attrs
        assert attrs["log_evidence"] == pytest.approx(normal(0.0, 2.0).log_prob(y).item(), abs=0.05)
    if device == "cuda":  # Simulated, a run of one draw at a time takes a minute.
        with pytest.warns(UserWarning, match="not converged|one draw at a time"):
            probgen.posterior(through_numpy, there, y, max_seconds=1, progress=False, seed=0)
    SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO()).step(there, y.to(device))


@pytest.mark.parametrize("part", [*FAMILIES, "Mixture", "posterior"])
def test_no_tensor_is_made_on_the_wrong_device(part):
    result = subprocess.run([sys.executable, "-m", __name__, part], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_cuda
@pytest.mark.parametrize(("family", "kind"), CASES)
def test_cuda_runs_every_feature(family, kind, tmp_path):
    use_every_feature(family, kind, "cuda", tmp_path)


@needs_cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_runs_mixed_tables(family):
    use_a_mixed_table(family, "cuda")


@needs_cuda
def test_cuda_runs_a_mixture():
    use_a_mixture("cuda")


@needs_cuda
def test_cuda_runs_a_posterior():
    use_a_posterior("cuda")


@needs_cuda
def test_cuda_takes_a_model_whose_constants_are_plain_numbers():
    use_plain_numbers("cuda")


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.rnn.fp32_precision = 'ieee'",
    ],
)
def test_tf32_is_off_for_a_block_however_it_was_turned_on(setting):
    script = f"""
import runpy, torch
without_tf32 = runpy.run_path({precision.__file__!r})["without_tf32"]
backends = torch.backends
{setting}
def flags():
    kinds = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    return [kind.fp32_precision for kind in kinds]
before = flags()
with without_tf32():
    assert "tf32" not in flags()
    if "fp32_precision" not in {setting!r}:
        assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
assert flags() == before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_device_without_float64_is_refused_for_that(tmp_path, monkeypatch):
    linear = probgen.VAE((2,))
    linear.save(tmp_path / "model")

    def empty(*args, dtype=None, device=None, usual=torch.empty, **options):
        if device == torch.device("mps"):
            if dtype == torch.float64:
                raise TypeError("The MPS framework doesn't support float64.")
            device = "cpu"
        return usual(*args, dtype=dtype, device=device, **options)

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(ValueError, match=r"Cannot use the device 'mps' \(.*float64"):
        probgen.load(tmp_path / "model", device="mps")


if __name__ == "__main__":
    from tests.other_device import Simulated

    torch.manual_seed(0)
    with Simulated():
        with pytest.raises(RuntimeError, match="mixes tensors"):
            torch.zeros(2, device="other") + torch.zeros(2)
        if sys.argv[1] == "Mixture":
            use_a_mixture("other")
            sys.exit()
        if sys.argv[1] == "posterior":
            use_a_posterior("other")
            use_plain_numbers("other")
            sys.exit()
        for kind in ("table", "images"):
            with tempfile.TemporaryDirectory() as folder:
                use_every_feature(sys.argv[1], kind, "other", folder)
        use_a_mixed_table(sys.argv[1], "other")
