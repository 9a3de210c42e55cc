import json

import pytest

LIBRARY = """
import torch


def shift(x):
    return x + torch.ones(2)


def scale(x):
    return x * torch.full((2,), 3.0)
"""


@pytest.fixture
def project(write, device):
    """A package with two mistakes, and `train.py`, which meets the first twice and the second once."""
    write("[project]\nname = 'shop'\n", "pyproject.toml")
    write(LIBRARY, "shop/layers/base.py")
    write(
        f"""
        import torch
        from shop.layers.base import scale, shift
        print(scale(shift(shift(torch.zeros(2, device="{device}")))).tolist())
        """,
        "train.py",
    )


@pytest.fixture
def found(tmp_path):
    """The file, line and count of each finding in `report.json`."""

    def read(section="findings"):
        report = json.loads((tmp_path / "report.json").read_text())
        return [(each["file"], each["line"], each["count"]) for each in report[section]]

    return read


def run_pytest(cli, *options):
    """`pytest --fakeaccel`, in a fork that has torch already. Its first path has a folder named pytest."""
    arguments = ["--fakeaccel", *options]
    return cli(before=f"import sys; del sys.path[0]; import pytest; sys.exit(pytest.main({arguments}))")
