"""A method whose second rank has less memory than its first."""

import os

import torch

from lavis_cl.methods import Vanilla, register_method


def allocate(rows, room):
    if os.environ["RANK"] == "1" and rows > room:
        raise torch.cuda.OutOfMemoryError


@register_method("cramped")
class Cramped(Vanilla):
    def loss(self, batch):
        allocate(len(batch), 3)
        return super().loss(batch)

    def answer(self, features, questions):
        allocate(len(questions), 2)
        return super().answer(features, questions)
