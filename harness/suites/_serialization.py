"""Saving tensors and getting them back (pytorch#74738)."""

from __future__ import annotations

import copy
import io
import os
import pickle
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faker
import numpy as np
import torch
from torch import nn

from harness._inputs.layouts import LAYOUTS
from harness._inputs.operands import CPU, awkward, random_values
from harness._ranks.watchdog import watchdog
from harness._testing.suite import Suite, cases, expect
from harness.suites._dtypes import ALL

_OPEN_ON_CPU = """
import sys, torch
print([tensor.tolist() for tensor in torch.load(sys.argv[1], map_location="cpu", weights_only=True).values()])
"""


def _saved(value: object, **options: Any) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


_WAYS: dict[str, Callable[[Any], Any]] = {
    "weights_only": lambda value: torch.load(_saved(value), weights_only=True),
    "any_object": lambda value: torch.load(_saved(value), weights_only=False),
    "legacy_format": lambda value: torch.load(
        _saved(value, _use_new_zipfile_serialization=False), weights_only=False
    ),
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}
_KEEP_SHARING = [
    way for way in _WAYS if way != "pickle"
]  # plain pickle does not keep storages shared, even on CPU


class _Rebuilt:
    """Pickles as a tensor did that had no storage to save: as a call of one of torch's rebuild functions."""

    def __init__(self, path: str, values: torch.Tensor, device: torch.device, requires_grad: bool) -> None:
        self.path, self.values, self.device, self.requires_grad = path, values, device, requires_grad

    def __reduce__(self) -> tuple[object, ...]:
        values = self.values
        if self.path == "numpy":  # which has no bfloat16
            values = (values.float() if values.dtype is torch.bfloat16 else values).numpy()  # type: ignore[assignment]
        rebuild = getattr(torch._utils, f"_rebuild_device_tensor_from_{self.path}")
        return rebuild, (values, self.values.dtype, str(self.device), self.requires_grad)


def _numpy_globals(values: torch.Tensor) -> list[Any]:
    array = values.numpy()
    return [array.__reduce__()[0], np.ndarray, np.dtype, type(array.dtype)]


def _tied_model() -> nn.Sequential:
    model = nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    return model


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    optimizer.zero_grad()
    model(torch.tensor([1, 5, 2], device=device)).square().mean().backward()
    optimizer.step()


class Serialization(Suite):
    """`torch.save`, `torch.load`, pickle and deepcopy."""

    _replayable = True

    @cases(way=_WAYS, dtype=ALL)
    def test_tensor(self, way: str, dtype: torch.dtype) -> None:
        """Empty, 0-dim and plain tensors come back with their values, on the device."""
        values = [random_values(shape, dtype) for shape in [(), (0, 2), (3, 11)]]
        loaded = _WAYS[way]([each.to(self.device) for each in values])
        self.assert_equal((loaded, [each.device for each in loaded]), (values, [self.device] * 3))

    @cases(way=_WAYS)
    def test_layout(self, way: str) -> None:
        """A tensor comes back with its strides."""
        self.require("strided_views")
        for form in LAYOUTS:
            operand = awkward(random_values((2, 3, 1, 4), torch.float32), form)
            expected, loaded = operand.place(CPU).tensor, _WAYS[way](operand.place(self.device).tensor)
            self.assert_equal((loaded, loaded.stride()), (expected, expected.stride()))

    @cases(way=["weights_only", "deepcopy"], dtype=[torch.complex64])
    def test_lazy_bits(self, way: str, dtype: torch.dtype) -> None:
        """Conjugate and negative views come back with their values."""
        self.require("conjugate_views", "negative_views")
        values = random_values((5,), dtype).conj()
        tensor = values.conj().to(self.device).conj()
        self.assert_equal([_WAYS[way](tensor), _WAYS[way](tensor.imag)], [values, values.imag])

    @cases(way=_KEEP_SHARING)
    def test_views_still_share(self, way: str) -> None:
        """Views that are saved together share memory afterwards, but not with the originals."""
        self.require("strided_views", "storages")

        def program(device: torch.device) -> object:
            base = torch.arange(12.0).to(device)
            loaded = _WAYS[way]([base, base[3:9].view(2, 3).t(), base[::5]])
            loaded[1].add_(100)
            return loaded, base

        self._like_cpu(program, slack=0)

    @cases(way=_WAYS)
    def test_parameter(self, way: str) -> None:
        """A parameter comes back as a parameter, with its `requires_grad`."""
        values = torch.randn(3)
        loaded = _WAYS[way]([nn.Parameter(values.to(self.device), flag) for flag in (True, False)])
        self.assert_equal(
            [(each, type(each), each.requires_grad) for each in loaded],
            [(values, nn.Parameter, flag) for flag in (True, False)],
        )

    @cases(way=["any_object", "deepcopy", "pickle"])
    def test_module_keeps_weights_tied(self, way: str) -> None:
        """A whole module comes back with its state, and with tied weights still tied."""
        model = _tied_model()
        expected = copy.deepcopy(model.state_dict())
        loaded = _WAYS[way](model.to(self.device))
        self.assert_equal(loaded.state_dict(), expected)
        expect(loaded[2].weight is loaded[0].weight, "the weights are no longer tied")

    @cases(way=_KEEP_SHARING)
    def test_state_dict_keeps_weights_tied(self, way: str) -> None:
        """The tied entries of a state dict still share memory afterwards."""
        state = _WAYS[way](_tied_model().to(self.device).state_dict())
        state["0.weight"].fill_(3)
        self.assert_equal(state["2.weight"], torch.full((7, 4), 3.0))

    @cases(through=["device", "cpu"], weights_only=[True, False])
    def test_training_resumes(self, through: str, weights_only: bool) -> None:
        """A model and optimizer restored from a checkpoint take the same step as the originals."""
        self.require("autograd")
        models = [_tied_model().to(self.device) for _ in range(2)]
        optimizers = [torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3) for model in models]
        _step(models[0], optimizers[0], self.device)
        file = _saved([models[0].state_dict(), optimizers[0].state_dict()])
        states = torch.load(file, map_location="cpu" if through == "cpu" else None, weights_only=weights_only)
        models[1].load_state_dict(states[0])
        optimizers[1].load_state_dict(states[1])
        for model, optimizer in zip(models, optimizers, strict=True):
            _step(model, optimizer, self.device)
        self.assert_close(models[1].state_dict(), models[0].state_dict(), slack=10)
        self.assert_equal({state["exp_avg"].device for state in optimizers[1].state.values()}, {self.device})

    @cases(
        form=["string", "device", "dict", "function"],
        direction=["to_cpu", "to_device"],
        weights_only=[True, False],
    )
    def test_map_location(self, form: str, direction: str, weights_only: bool) -> None:
        """Each form of `map_location` moves a saved view between CPU and the device."""
        source, target = (self.device, CPU) if direction == "to_cpu" else (CPU, self.device)
        locations: dict[str, Any] = {
            "string": target.type,
            "device": target,
            "dict": {str(source): str(target)},
            "function": lambda storage, location: storage if target == CPU else storage.to(device=target),
        }
        values = random_values((3, 11), torch.float32)
        file = _saved(values.to(source)[1:].t())
        loaded = torch.load(file, map_location=locations[form], weights_only=weights_only)
        self.assert_equal(loaded.device, target)
        self._compare_on_host(loaded.cpu(), values[1:].t(), "the loaded tensor")

    def test_file_names_the_device(self) -> None:
        """A saved storage's location is the device with its index, or CPU."""
        self.require("storages")
        locations: list[str] = []
        torch.load(_saved(torch.ones(2, device=self.device)), map_location=lambda _, at: locations.append(at))  # type: ignore[arg-type, return-value]
        expect(set(locations) <= {str(self.device), "cpu"} and locations, f"the file says {locations}")

    def test_opens_on_a_machine_without_the_device(self) -> None:
        """A process without the backend loads a checkpoint with `map_location="cpu"`."""
        watchdog.allow(4)
        values = torch.arange(6.0).view(2, 3)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint.pt")
            torch.save(
                {"weight": nn.Parameter(values.to(self.device)), "view": values.to(self.device).t()}, path
            )
            environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
            command = [sys.executable, "-c", _OPEN_ON_CPU, str(path)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        expect(not done.returncode, f"plain torch cannot open the file: {done.stderr.strip()[-500:]}")
        self.assert_equal(done.stdout.splitlines()[-1], str([values.tolist(), values.t().tolist()]))

    def test_map_location_meta(self) -> None:
        """A saved tensor loads onto the meta device with its shape."""
        loaded = torch.load(_saved(torch.ones(2, 3, device=self.device)), map_location="meta")
        self.assert_equal((loaded.device.type, loaded.shape), ("meta", (2, 3)))

    @cases(
        path=["cpu_tensor", "numpy"],
        weights_only=[True, False],
        dtype=[torch.float32, torch.bfloat16, torch.int64],
    )
    def test_rebuild(self, path: str, weights_only: bool, dtype: torch.dtype) -> None:
        """A tensor pickled as a CPU tensor or a numpy array is rebuilt on the device, or mapped to CPU."""
        values, requires_grad = random_values((3, 11), dtype), dtype.is_floating_point
        file = _saved(_Rebuilt(path, values, self.device, requires_grad))
        with torch.serialization.safe_globals(_numpy_globals(values.float() if requires_grad else values)):
            loaded = torch.load(file, weights_only=weights_only)
            file.seek(0)
            on_cpu = torch.load(file, map_location="cpu", weights_only=weights_only)
        self.assert_equal((loaded, loaded.device, loaded.requires_grad), (values, self.device, requires_grad))
        self._compare_on_host(on_cpu, values, "the tensor mapped to CPU")

    @cases(locale=["en_US", "ja_JP", "ru_RU"], mmap=[False, True])
    def test_checkpoint_with_user_data(self, locale: str, mmap: bool) -> None:
        """Keys, file names and objects in several languages survive, with or without `mmap`."""
        fake = faker.Faker(locale)
        fake.seed_instance(zlib.crc32(locale.encode()))
        tensors = {
            fake.unique.name(): random_values((fake.random_int(0, 40),), torch.float32) for _ in range(8)
        }
        payload = fake.pydict(8, value_types=[str, int, float, bool]) | {"notes": fake.text()}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, fake.file_name(extension="pt"))
            torch.save(
                {"tensors": {key: each.to(self.device) for key, each in tensors.items()}, "payload": payload},
                path,
            )
            self.assert_equal(torch.load(path, mmap=mmap), {"tensors": tensors, "payload": payload})
