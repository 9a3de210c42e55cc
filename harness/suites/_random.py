"""Random numbers. They cannot equal CPU's, so their distribution and reproducibility are tested."""

from __future__ import annotations

import copy
import pickle
import unittest
from types import ModuleType

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from harness._inputs.operands import awkward
from harness._testing.suite import Suite, cases, expect, refused
from harness.suites._draws import DRAWS, critical_distance, distance
from harness.suites._dtypes import FLOATS

_COUNT = 40_001
_WITH_GENERATOR = [name for name, draw in DRAWS.items() if draw.takes_generator]


class Random(Suite):
    """Distributions, seeds, generators and their states."""

    def _draw(self, name: str = "randn", count: int = 257, **generator: torch.Generator) -> list[float]:
        return DRAWS[name].fn(torch.empty(count, device=self.device), **generator).tolist()

    def _generator(self, seed: int) -> torch.Generator:
        self.require("generators")
        return torch.Generator(self.device).manual_seed(seed)

    def _states(self) -> ModuleType:
        return torch if self.device.type == "cpu" else self.module

    def _require_own_generator(self) -> None:
        if self.device.type == "cpu":
            raise unittest.SkipTest("the device's generator is CPU's")

    def _check_distribution(self, name: str, sample: torch.Tensor, rounding: float = 0.0) -> None:
        found, allowed = distance(DRAWS[name], sample), critical_distance(sample.numel()) + rounding
        expect(
            found <= allowed,
            f"wrong distribution: {name} is {found:.3f} from it, and {allowed:.3f} is allowed",
        )

    @cases(
        draw=DRAWS,
        dtype=FLOATS,
        quick=lambda draw, dtype: dtype is torch.float32 or draw in ("rand", "randn"),
    )
    def test_distribution(self, draw: str, dtype: torch.dtype) -> None:
        """A large sample passes a Kolmogorov-Smirnov test against the op's distribution."""
        self._seed(1)
        sample = DRAWS[draw].fn(torch.empty(_COUNT, dtype=dtype, device=self.device))
        self.assert_equal(sample.device, self.device)
        self._check_distribution(draw, sample.cpu(), 2 * torch.finfo(dtype).eps)

    @cases(draw=["rand", "randn", "bernoulli_", "randint", "dropout"])
    def test_elements_are_independent(self, draw: str) -> None:
        """Draws are uncorrelated at every lag, which finds a block that restarts the sequence."""
        self._seed(2)
        sample = torch.tensor(self._draw(draw, 8192) + self._draw(draw, 8192), dtype=torch.float64)
        spectrum = torch.fft.rfft((sample - sample.mean()) / sample.std(), 2 * len(sample))
        correlations = torch.fft.irfft(spectrum.abs().square())[1 : len(sample)] / len(sample)
        lag = int(correlations.abs().argmax())
        expect(correlations[lag].abs() < 0.08, f"draws that lie {lag + 1} apart are correlated")

    @cases(draw=[name for name, draw in DRAWS.items() if draw.fills], form=["sliced", "transposed", "offset"])
    def test_fills_a_view(self, draw: str, form: str) -> None:
        """An in-place draw fills every element of a view, and nothing around it."""
        self.require("strided_views")
        self._seed(3)
        operand = awkward(torch.full((65, 33), 1000.0), form)
        tensor, memory = operand.place(self.device)
        assert memory is not None
        DRAWS[draw].fn(tensor)
        after, outside = memory.cpu(), operand.outside()
        self._compare_on_host(after[outside], operand.memory[outside], "the memory around the view")
        expect((after[~outside] != 1000).all(), "some elements were not written")
        self._check_distribution(draw, after[~outside])

    @cases(draw=DRAWS)
    def test_follows_the_seed(self, draw: str) -> None:
        """One seed repeats the numbers, another changes them, and each draw advances the generator."""
        runs = []
        for seed in (7, 7, 8):
            self._seed(seed)
            runs.append((self._draw(draw), self._draw(draw)))
        expect(runs[0] == runs[1], "the same seed gave other numbers")
        expect(runs[0][0] != runs[0][1], "the generator did not advance")
        expect(runs[2][0] not in runs[0], "another seed gave the same numbers")

    @cases(draw=_WITH_GENERATOR)
    def test_follows_its_generator(self, draw: str) -> None:
        """A draw with `generator=` uses and advances that generator alone."""
        runs, after = [], []
        for default_seed, seed in ((1, 7), (2, 7), (1, 8)):
            self._seed(default_seed)
            generator = self._generator(seed)
            runs.append((self._draw(draw, generator=generator), self._draw(draw, generator=generator)))
            after.append(self._draw())
        expect(runs[0] == runs[1], "generators with the same seed gave other numbers")
        expect(runs[0][0] != runs[0][1], "the generator did not advance")
        expect(runs[2][0] not in runs[0], "a generator with another seed gave the same numbers")
        self._seed(1)
        expect(after[0] == self._draw(), "a draw from its own generator moved the default one")

    @cases(draw=DRAWS)
    def test_leaves_the_cpu_generator_alone(self, draw: str) -> None:
        """Seeding the device and drawing on it leave CPU's generator unchanged."""
        self._require_own_generator()
        before = torch.get_rng_state()
        self._seed(4)
        self._draw(draw)
        expect(
            torch.equal(before, torch.get_rng_state()),
            "seeding or drawing on the device moved CPU's generator",
        )

    def test_manual_seed_reaches_the_device(self) -> None:
        """`torch.manual_seed` and the device module's functions seed the device alike."""
        runs = []
        for seed_with in (torch.manual_seed, self._states().manual_seed, self._seed):
            seed_with(11)
            self.assert_equal(self._states().initial_seed(), 11)
            runs.append(self._draw())
        expect(runs[0] == runs[1] == runs[2], "the ways to seed the device disagree")

    def test_default_state_round_trip(self) -> None:
        """The state is a byte tensor on CPU, and restoring it repeats the numbers."""
        self._seed(5)
        self._draw()
        state = self._states().get_rng_state()
        self.assert_equal((state.dtype, state.device.type), (torch.uint8, "cpu"))
        expected = self._draw(), self._draw("rand")
        self._seed(6)
        self._states().set_rng_state(state)
        expect((self._draw(), self._draw("rand")) == expected, "the restored state gave other numbers")

    @cases(way=["set_state", "clone_state", "deepcopy", "pickle"])
    def test_generator_is_copied(self, way: str) -> None:
        """A copy of a generator has its seed, and continues its sequence."""
        generator = self._generator(5)
        self._draw(generator=generator)
        twin = {
            "set_state": lambda: self._generator(6).set_state(generator.get_state()),
            "clone_state": generator.clone_state,
            "deepcopy": lambda: copy.deepcopy(generator),
            "pickle": lambda: pickle.loads(pickle.dumps(generator)),
        }[way]()  # type: ignore[no-untyped-call]
        self.assert_equal((twin.device.type, twin.initial_seed()), (self.device.type, 5))
        expect(self._draw(generator=generator) == self._draw(generator=twin), "the copy gave other numbers")

    def test_reseeding_restarts(self) -> None:
        """`manual_seed` restarts a generator's sequence, also for 0 and for a seed beyond 32 bits."""
        generator = self._generator(1)
        for seed in (1, 0, 2**40 + 3):
            first = self._draw(generator=generator.manual_seed(seed))
            self.assert_equal(generator.initial_seed(), seed)
            expect(
                self._draw(generator=generator.manual_seed(seed)) == first, "the same seed gave other numbers"
            )

    def test_generators_are_separate(self) -> None:
        """Using or making one generator does not affect another."""
        one, other = self._generator(1), self._generator(1)
        first = self._draw(generator=one)
        self._generator(2)
        expect(self._draw(generator=other) == first, "two generators share their state")

    def test_seed_picks_a_new_seed(self) -> None:
        """`Generator.seed` picks a new seed each time, returns it and uses it."""
        generator = self._generator(1)
        seeds = [generator.seed(), generator.seed()]
        self.assert_equal(generator.initial_seed(), seeds[1])
        expect(len({1, *seeds}) == 3, "seed() repeated a seed")
        expect(
            self._draw(generator=generator) == self._draw(generator=self._generator(seeds[1])),
            "seed() is unused",
        )

    def test_cpu_generator_is_refused(self) -> None:
        """A draw on the device raises if it is given a CPU generator."""
        self.require("device_checks")
        with refused("a CPU generator for a draw on the device"):
            self._draw(generator=torch.Generator())

    def test_fork_rng(self) -> None:
        """`fork_rng` restores the device's generator."""
        self._require_own_generator()
        with torch.random.fork_rng(devices=[0], device_type=self.device.type):
            inside = self._draw()
        expect(self._draw() == inside, "fork_rng did not restore the device's generator")

    @cases(size=[0, 1, 31, 33, 1025])
    def test_randperm_is_a_permutation(self, size: int) -> None:
        """`randperm` holds each number exactly once."""
        self.assert_equal(sorted(torch.randperm(size, device=self.device).tolist()), list(range(size)))

    def test_wide_integer_range(self) -> None:
        """`randint` covers a range near 2^61, with random low bits."""
        self._seed(1)
        sample = torch.randint(2**60, 2**61, (257,), device=self.device).cpu()
        expect(sample.min() >= 2**60 and sample.max() > 1.5 * 2**60, "the range is not the one asked for")
        expect(len((sample % 4).unique()) == 4, "the low bits are not random")

    def test_dropout_gradient_follows_its_mask(self) -> None:
        """Dropout's backward pass uses the mask of its forward pass."""
        self.require("autograd")
        ones = torch.ones(33, 9, device=self.device, requires_grad=True)
        dropped = F.dropout(ones.t(), 0.75)
        self.assert_close(torch.autograd.grad(dropped.sum(), ones)[0].t(), dropped.cpu())

    def test_dropout_at_its_limits(self) -> None:
        """Dropout gives CPU's results with a probability of 0 or 1, and outside training."""

        def program(device: torch.device) -> object:
            x = torch.randn(33).to(device)
            fused = [
                torch.native_dropout(x, p, train) for p, train in [(0.5, False), (0.0, True), (1.0, True)]
            ]
            return F.dropout(x, 0.0), F.dropout(x, 1.0), F.dropout(x, 0.5, training=False), fused

        self._like_cpu(program)

    @cases(reentrant=[False, True])
    def test_checkpoint_repeats_its_dropout(self, reentrant: bool) -> None:
        """Activation checkpointing recomputes dropout with the same mask."""
        self.require("autograd")
        ones = torch.ones(257, device=self.device, requires_grad=True)
        dropped = checkpoint(lambda x: F.dropout(x, 0.5) * x, ones, use_reentrant=reentrant)
        dropped.sum().backward()
        self.assert_close(ones.grad, 2 * dropped.cpu())
