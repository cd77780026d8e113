"""`from_diffusers`, on tiny checkpoints made here. benchmarks/cifar.py checks a real one."""

import json
import shutil

import diffusers
import pytest
import torch

import probgen

pytestmark = pytest.mark.filterwarnings("ignore:This schedule stops short")


def checkpoint(folder, channels=3, classes=None, **settings):
    unet = diffusers.UNet2DModel(
        sample_size=8,
        in_channels=3,
        out_channels=channels,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        num_class_embeds=classes,
    ).eval()
    scheduler = diffusers.DDPMScheduler(**{"num_train_timesteps": 50, "beta_end": 0.3} | settings)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
    return unet, scheduler


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"variance_type": "fixed_large", "clip_sample": False, "beta_schedule": "scaled_linear"},
        {"variance_type": "fixed_small_log", "prediction_type": "v_prediction"},
        {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2", "classes": 4},
        {"variance_type": "learned_range", "channels": 6, "trained_betas": [0.1] * 50},
    ],
)
@pytest.mark.parametrize("t", [2, 20, 50])
def test_a_reverse_step_is_that_of_diffusers(settings, t, tmp_path):
    unet, scheduler = checkpoint(tmp_path, **settings)
    model, x_t = probgen.from_diffusers(tmp_path), torch.randn(2, 3, 8, 8)
    labels = torch.tensor([3, 1]) if "classes" in settings else None
    with torch.no_grad():
        output, p = unet(x_t, t - 1, labels).sample, model.reverse(x_t, t, labels)
    theirs = scheduler.step(output, t - 1, x_t, torch.Generator().manual_seed(0)).prev_sample
    noise = torch.randn(x_t.shape, generator=torch.Generator().manual_seed(0))
    # diffusers recovers beta from float32 ratios of alpha-bar, to about 5e-4.
    assert torch.allclose(p.mean + p.stddev * noise, theirs, atol=1e-3)


def test_it_is_an_ordinary_ddpm_from_either_layout(tmp_path):
    _, scheduler = checkpoint(nested := tmp_path / "nested", variance_type="fixed_large")
    (flat := tmp_path / "flat").mkdir()
    for file in nested.rglob("*.*"):
        shutil.copy(file, flat)
    model, x = probgen.from_diffusers(str(flat)), torch.randint(256, (4, 3, 8, 8))
    bridge = scheduler._get_variance(1, variance_type="fixed_small")
    assert torch.allclose(model.reverse(x[:1], 1).variance, bridge, rtol=1e-3)
    drawn = model.sample(2, steps=3)
    assert drawn.min() >= 0 and drawn.max() <= 255 and torch.equal(drawn, drawn.round())  # noqa: PT018

    model.save(tmp_path / "model")
    bound = model.log_likelihood(x, seed=0)
    for other in (probgen.load(tmp_path / "model"), probgen.from_diffusers(nested)):
        assert torch.equal(other.elbo(x, seed=0).value, bound.value)
    probgen.fit(model, x, steps=20, batch_size=8, progress=False)
    assert model.elbo(x, seed=0).value.mean() > bound.value.mean()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thresholding": True}, "thresholding=True"),
        ({"rescale_betas_zero_snr": True}, "rescale_betas_zero_snr"),
        ({"variance_type": "fixed_large_log"}, "fixed_large_log"),
        ({"variance_type": "learned", "channels": 6}, "'learned'"),
        ({"clip_sample_range": 2.0}, "clip_sample_range"),
        ({"trained_betas": [0.5] * 20}, "20 trained_betas for 50 steps"),
        ({"channels": 6}, "does not fit"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(settings, message, tmp_path):
    checkpoint(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        probgen.from_diffusers(tmp_path)


def test_other_pipelines_and_folders_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model_index\.json"):
        probgen.from_diffusers(tmp_path)
    parts = {name: ["diffusers", "Model"] for name in ("unet", "scheduler", "vqvae")}
    (tmp_path / "model_index.json").write_text(json.dumps(parts))
    with pytest.raises(ValueError, match="pixel-space"):
        probgen.from_diffusers(tmp_path)


def test_bfloat16_moves_samples_by_less_than_a_hundredth_of_their_range(tmp_path):
    checkpoint(tmp_path, prediction_type="v_prediction")
    model = probgen.from_diffusers(tmp_path)
    coarse, exact = (model.sample(4, steps=10, seed=0, bfloat16=flag) for flag in (True, False))
    assert (coarse - exact).abs().mean() < 2.55


def test_a_parts_own_folder_comes_before_stale_files_at_the_top(tmp_path):
    unet, scheduler = checkpoint(tmp_path / "both")
    checkpoint(tmp_path / "stale", beta_end=0.2)
    for file in (tmp_path / "stale").glob("*/*"):
        shutil.copy(file, tmp_path / "both")
    model = probgen.from_diffusers(tmp_path / "both")
    assert torch.equal(model.network.unet.conv_in.weight, unet.conv_in.weight)
    assert torch.allclose(model.schedule.betas.float(), scheduler.betas)
