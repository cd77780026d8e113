"""Sampling google/ddpm-cifar10-32, against diffusers' pipeline at equal steps."""

import probgen
from benchmarks.speed.timing import Contest

NAME, IMAGES, STEPS = "google/ddpm-cifar10-32", 8, 50


def contests(args):
    import diffusers

    model = probgen.from_diffusers(NAME).to(args.device)
    pipeline = diffusers.DDPMPipeline.from_pretrained(NAME).to(args.device)
    pipeline.set_progress_bar_config(disable=True)
    model.sample(IMAGES, steps=2)
    pipeline(IMAGES, num_inference_steps=1)
    yield Contest(
        f"CIFAR-10 checkpoint: `sample` {IMAGES} in {STEPS} steps",
        lambda: model.sample(IMAGES, steps=STEPS),
        lambda: pipeline(IMAGES, num_inference_steps=STEPS, output_type="np"),
        repeats=1,
    )
