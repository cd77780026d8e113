"""Turning a pixel-space checkpoint of the diffusers library into a DDPM."""

import os
from pathlib import Path
from typing import Any

from probgen.api.ddpm import DDPM
from probgen.maths.prediction import second_bridge_variance
from probgen.maths.schedule import Schedule
from probgen.networks.diffusers_unet import import_diffusers
from probgen.seeding import seeded
from probgen.storage.files import PathLike

PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "velocity"}
VARIANCES = {
    "fixed_small": "posterior",
    "fixed_small_log": "posterior",
    "fixed_large": "beta",
    "learned_range": "learned",
}
# Each setting that changes the model, with the values that probgen implements.
SCHEDULER = {
    "_class_name": ("DDPMScheduler", "DDIMScheduler"),
    "prediction_type": tuple(PREDICTIONS),
    "variance_type": tuple(VARIANCES),
    "beta_schedule": ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"),
    "clip_sample_range": (1.0,),
    "thresholding": (False,),
    "rescale_betas_zero_snr": (False,),
}
UNET = {
    "_class_name": ("UNet2DModel",),
    "time_embedding_type": ("positional", "learned"),
    "class_embed_type": (None,),
}


def from_diffusers(checkpoint: PathLike) -> DDPM:
    """Return a diffusers pipeline as a DDPM over integer images (C, H, W), from 0 to 255.

    It keeps the checkpoint's betas, variances and clipping. diffusers has no decoder, so that is
    a rounded Gaussian with the variance of the bridge from step 2.

    Args:
        checkpoint: A folder, or a name on the Hugging Face Hub. Weights must be safetensors.
    """
    diffusers, name = import_diffusers(), os.fspath(checkpoint)
    try:
        index = diffusers.DiffusionPipeline.load_config(name)
    except OSError as error:
        raise FileNotFoundError(
            f"Found no diffusers pipeline at {name!r}. Pass a folder that holds model_index.json, "
            f"or the name of one on the Hugging Face Hub. ({str(error).splitlines()[0]})"
        ) from None
    parts = [key for key, part in index.items() if isinstance(part, list) and any(part)]
    if sorted(parts) != ["scheduler", "unet"]:
        raise ValueError(
            f"{name} has the parts {parts}, but probgen takes only a pixel-space model: one unet "
            "and its scheduler. A latent diffusion gives no likelihood for the pixels."
        )
    settings, _ = _config(diffusers.DDPMScheduler, name, "scheduler", SCHEDULER)
    _, (place, folder) = _config(diffusers.UNet2DModel, name, "unet", UNET)
    scheduler = diffusers.DDPMScheduler.from_config(settings)
    options = {"subfolder": folder, "use_safetensors": True, "low_cpu_mem_usage": False}
    with seeded(0):  # It draws first weights, only to replace them.
        unet = diffusers.UNet2DModel.from_pretrained(place, **options)
    model = DDPM(**_options(name, scheduler, unet.config), seed=0)
    model.get_submodule("network.unet").load_state_dict(unet.state_dict())
    return model.eval()


def _config(
    kind: Any, name: str, folder: str, allowed: dict[str, Any]
) -> tuple[Any, tuple[str, str | None]]:
    """Read a part's settings, from its own folder or else from the top, and say where they were."""
    # Given a subfolder on disk, diffusers would still prefer any settings at the top.
    own = Path(name, folder)
    place: tuple[str, str | None] = (str(own), None) if own.is_dir() else (name, folder)
    try:
        config = kind.load_config(place[0], subfolder=place[1])
    except OSError:
        config, place = kind.load_config(name), (name, None)
    for key, values in allowed.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(
                f"The {folder} of {name} has {key}={config[key]!r}, which probgen does not "
                f"implement. It takes {', '.join(map(repr, values))}."
            )
    return config, place


def _options(name: str, scheduler: Any, unet: Any) -> dict[str, Any]:
    settings, size = scheduler.config, unet.sample_size
    variance = VARIANCES[settings.variance_type]
    if size is None or unet.out_channels != unet.in_channels * (1 + (variance == "learned")):
        raise ValueError(
            f"The unet of {name} maps {unet.in_channels} channels of size {size} to "
            f"{unet.out_channels}, which does not fit variance_type={settings.variance_type!r}."
        )
    if len(scheduler.betas) != settings.num_train_timesteps:
        raise ValueError(
            f"The scheduler of {name} has {len(scheduler.betas)} trained_betas for "
            f"{settings.num_train_timesteps} steps. Make num_train_timesteps agree."
        )
    schedule = Schedule(scheduler.betas)
    return {
        "shape": (unet.in_channels, *((size, size) if isinstance(size, int) else size)),
        "schedule": schedule,
        "likelihood": "discretized",
        "prediction": PREDICTIONS[settings.prediction_type],
        "variance": variance,
        "decoder_variance": None if variance == "learned" else second_bridge_variance(schedule),
        "clip": settings.clip_sample,
        "whole_steps": True,
        "classes": unet.num_class_embeds,
        "unet": {key: value for key, value in unet.items() if not key.startswith("_")},
    }
