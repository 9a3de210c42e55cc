import random

import pytest
import torch

from fakeaccel._checks.races.grid import Grid
from fakeaccel._checks.races.spans import span_of


def random_layout(rng):
    """A span, and the addresses of its bytes."""
    dtype, dims = rng.choice([torch.uint8, torch.float32]), range(rng.randrange(4))
    shape, strides = [rng.randint(1, 4) for _ in dims], [rng.choice([0, 1, 2, 3, 8, 12, 48]) for _ in dims]
    offset = rng.randrange(100)
    elements = torch.arange(1000).as_strided(shape, strides, offset).flatten().tolist()
    addresses = {each * dtype.itemsize + byte for each in elements for byte in range(dtype.itemsize)}
    return span_of((dtype, tuple(shape), tuple(strides), offset)), addresses


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_every_span_that_shares_a_byte(seed):
    rng, grid = random.Random(seed), Grid()
    layouts = dict(enumerate(random_layout(rng) for _ in range(150)))
    for number, (span, _) in layouts.items():
        grid.add(span, number)
    for number in rng.sample(range(150), 50):
        grid.remove(layouts.pop(number)[0], number)
    for span, addresses in layouts.values():
        sharing = {number for number, (_, others) in layouts.items() if addresses & others}
        assert sharing <= set(grid.near(span)) <= layouts.keys()
