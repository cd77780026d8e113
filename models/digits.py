"""The data of the worked models: 1797 handwritten digits, 8 x 8 pixels, with values 0 to 16.

They are from Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits" (UCI Machine
Learning Repository, CC BY 4.0), as scikit-learn ships them.
"""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor

SHAPE = (1, 8, 8)
LEVELS = 17


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor


def load(device: str = "cpu") -> tuple[Digits, Digits]:
    """Return 1500 digits to train on, and 297 held out."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).view(-1, *SHAPE)
    labels = torch.tensor(data.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    train, test = (Digits(images[i].to(device), labels[i].to(device)) for i in order.split(1500))
    return train, test
