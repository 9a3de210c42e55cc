"""For each patch of `--fakeaccel-move`, test code that needs it."""

from pathlib import Path

import numpy as np
import torch

import fakeaccel
from fakeaccel._move.callers import TestFiles
from fakeaccel._move.patches import moving


def _moving():
    return moving(TestFiles(Path(__file__).parents[3]))


def moved_constructors():
    with _moving():
        assert not any(each.is_cpu for each in (torch.from_numpy(np.ones(1)), torch.LongTensor([1])))


def moved_modules():
    with _moving():
        assert not torch.nn.Linear(1, 1).weight.is_cpu


def moved_generators():
    expected = torch.rand(2, generator=torch.Generator().manual_seed(0)).tolist()
    with _moving():
        torch.manual_seed(0)
        assert torch.zeros(2).uniform_().tolist() == expected


def moved_comparisons():
    with _moving():
        torch.testing.assert_close(torch.ones(1), torch.ones(1).cpu())


def moved_loaders():
    with _moving():
        assert next(iter(torch.utils.data.DataLoader([torch.ones(1)], num_workers=1))).tolist() == [[1]]


def moved_autocast():
    with _moving(), torch.autocast("cpu"):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16


def moved_threads():
    with _moving():
        assert fakeaccel.spawn(lambda rank: torch.ones(1).is_cpu) == [False, False]
