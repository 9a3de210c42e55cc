"""Which collective backend a device gets (pytorch#140536)."""

from __future__ import annotations

import unittest

import torch
import torch.distributed as dist

from harness._ranks.server import destroy_groups
from harness._testing.execute import run_isolated
from harness._testing.suite import Suite, cases, refused
from harness._vendor.features import backend_of


class DefaultBackend(Suite):
    """`dist.get_default_backend_for_device`, and the group that its answer makes."""

    def _require_torch_distributed(self) -> None:
        if not dist.is_available():
            raise unittest.SkipTest("this torch was built without torch.distributed")

    def test_device_maps_to_its_backend(self) -> None:
        """Each spelling of the device maps to its backend, which is available."""
        self.require("distributed")
        name = self.device.type
        spellings: list[str | torch.device] = [name, f"{name}:0", torch.device(name)]
        found = [dist.get_default_backend_for_device(each) for each in spellings]
        self.assert_equal(found, [backend_of(self.harness)] * 3)
        self.assert_equal(dist.is_backend_available(found[0]), True)

    def test_cpu_still_maps_to_gloo(self) -> None:
        """Loading the device leaves CPU's default backend as it was."""
        self._require_torch_distributed()
        self.assert_equal(dist.get_default_backend_for_device("cpu"), "gloo")

    def test_unknown_device_is_refused(self) -> None:
        """A device without a backend raises `ValueError`."""
        self._require_torch_distributed()
        with refused("asking for the backend of a device that has none", ValueError):
            dist.get_default_backend_for_device("meta")

    @cases(naming=["backend", "device_and_backend"])
    def test_group_of_one(self, naming: str) -> None:
        """A group of one rank reduces, reports its backend, and can be destroyed."""
        self.require("distributed")
        run_isolated(self, "_make_group", naming=naming)

    def _make_group(self, naming: str) -> None:
        backend = backend_of(self.harness)
        name = backend if naming == "backend" else f"{self.device.type}:{backend}"
        dist.init_process_group(name, rank=0, world_size=1, init_method="env://")
        tensor = torch.ones(3, device=self.device)
        dist.all_reduce(tensor)
        self.assert_equal((tensor, dist.get_backend()), ([1, 1, 1], name))
        if naming == "backend":
            self.assert_equal(dist.distributed_c10d._get_default_group()._get_backend_name(), backend)
        destroy_groups()
        self.assert_equal(dist.is_initialized(), False)
