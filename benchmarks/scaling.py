"""Rows a second that `fit` trains on: torchrun --nproc-per-node N benchmarks/scaling.py"""

import os

import torch

import probgen

torch.manual_seed(0)
processes = int(os.environ.get("WORLD_SIZE", 1))
for family, shape, batch, steps in (("VAE", (784,), 256, 300), ("DDPM", (1, 16, 16), 64, 100)):
    x, model = torch.randn(5000, *shape), getattr(probgen, family)(shape)
    for count in (5, steps):
        seconds = probgen.fit(
            model, x, steps=count, batch_size=batch * processes, progress=False
        ).seconds
    if os.environ.get("RANK", "0") == "0":
        print(f"{family} of {shape}: {steps * batch * processes / seconds:.0f} rows a second")
