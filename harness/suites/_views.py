"""Tensors that share memory."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch

from harness._inputs.operands import random_values
from harness._testing.suite import Suite, cases, expect, refused

View = Callable[[torch.Tensor], torch.Tensor]

# Each takes a tensor of shape [4, 6], which does not begin its storage.
_VIEWS: dict[str, View] = {
    "view": lambda x: x.view(2, -1, 3),
    "reshape": lambda x: x.reshape(8, 3),
    "reshape_of_slice": lambda x: x[:, ::2].reshape(2, 2, 3),
    "flatten": lambda x: x.flatten(),
    "transpose": lambda x: x.t(),
    "permute": lambda x: x.view(2, 3, 4).permute(2, 0, 1),
    "select": lambda x: x[2],
    "element": lambda x: x[1, 3],
    "slice": lambda x: x[1:, 1::2],
    "narrow": lambda x: x.narrow(1, 2, 3),
    "diagonal": lambda x: x.diagonal(1),
    "unsqueeze": lambda x: x[1:2].squeeze(0).unsqueeze(-1),
    "unfold": lambda x: x.unfold(1, 2, 3),
    "split": lambda x: x.split([2, 4], dim=1)[1],
    "unbind": lambda x: x.unbind(1)[4],
    "as_strided": lambda x: x.as_strided((2, 2), (7, 2)),
    "as_strided_offset": lambda x: x.as_strided((2, 2), (7, 2), 0),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "dtype": lambda x: x.view(torch.int32),
    "complex": lambda x: torch.view_as_complex(x.view(4, 3, 2)),
    "imaginary": lambda x: torch.view_as_complex(x.view(4, 3, 2)).imag,
    "conjugate_imaginary": lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj().imag,
}
_NEEDS = {"dtype": torch.int32} | dict.fromkeys(
    ("complex", "imaginary", "conjugate_imaginary"), torch.complex64
)


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _shared(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _random_view(tensor: torch.Tensor, choose: random.Random) -> torch.Tensor:
    if not tensor.dim():
        return tensor.unsqueeze(0)
    dim, other = choose.randrange(tensor.dim()), choose.randrange(tensor.dim())
    start = choose.randrange(tensor.shape[dim])
    views: list[View] = [
        lambda x: x.transpose(dim, other),
        lambda x: x.select(dim, start),
        lambda x: x[(slice(None),) * dim + (slice(start // 2, None, choose.randint(1, 3)),)],
        lambda x: x.unsqueeze(dim),
        lambda x: x.reshape(-1, x.shape[-1]),
    ]
    return choose.choice(views)(tensor)


class Views(Suite):
    """Views, strides and aliasing."""

    _replayable = True

    @cases(view=_VIEWS)
    def test_shares_memory(self, view: str) -> None:
        """A view has CPU's geometry, and a write to it or to its base shows in both."""
        self.require("strided_views", "storages")
        self.require(_NEEDS.get(view, torch.float32))
        if view == "conjugate_imaginary":
            self.require("conjugate_views", "negative_views")

        def program(device: torch.device) -> object:
            memory = torch.arange(40.0).to(device)
            part = _VIEWS[view](memory[8:32].view(4, 6))
            seen = [_geometry(part), _shared(part, memory), part.data_ptr() - memory.data_ptr(), part.clone()]
            memory.mul_(2)
            seen.append(part.clone())
            for write in (lambda: part.add_(3), lambda: part.fill_(7), part.zero_):
                write()  # type: ignore[no-untyped-call]
                seen.append(memory.clone())
            return seen

        self._like_cpu(program, slack=0)

    @cases(chain=range(12))
    def test_random_chain(self, chain: int) -> None:
        """A seeded chain of views and writes gives CPU's values, strides and aliasing."""
        self.require("strided_views", "storages")

        def program(device: torch.device) -> object:
            choose = random.Random(chain)
            tensors = [random_values((4, 5, 6), torch.float32).round().to(device)]
            for _ in range(12):
                view = _random_view(choose.choice(tensors), choose)
                other = random_values(view.shape, torch.float32).round().to(device)
                getattr(view, choose.choice(["add_", "copy_", "sub_", "clamp_max_"]))(other)
                tensors.append(view)
            return [(tensor, _geometry(tensor), _shared(tensor, tensors[0])) for tensor in tensors]

        self._like_cpu(program, slack=0)

    def test_assignment(self) -> None:
        """Indexing by slices, tensors and masks reads and writes as on CPU."""

        def program(device: torch.device) -> object:
            x = torch.zeros(4, 5, device=device)
            x[1:][0, 2] = 7
            x[:, 3] = torch.arange(4.0, device=device)
            x.t()[torch.tensor([0, -1], device=device), 1:3] = 2.5
            x[x == 0] = -1
            x[2:].index_put_((torch.tensor([1, 1, 0], device=device),), x[0].clone(), accumulate=True)
            return x, x[torch.tensor([-1, 0])], x[[0, 2], [1, -2]]

        self._like_cpu(program)

    def test_elementwise_ops_keep_a_dense_layout(self) -> None:
        """Elementwise results of a channels-last tensor have CPU's strides."""
        self.require("strided_views")

        def program(device: torch.device) -> object:
            x = torch.ones(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
            resized = [op(x, out=x.new_empty(0)) for op in (torch.abs, torch.neg)]
            return [result.stride() for result in (x + x, x.relu(), x * 2, x.to(torch.int64), *resized)]

        self._like_cpu(program)

    def test_view_of_incompatible_strides_is_refused(self) -> None:
        """A flat view of a transposed matrix raises."""
        self.require("strided_views")
        with refused("a flat view of a transposed matrix"):
            torch.ones(2, 3, device=self.device).t().view(6)

    def test_view_beyond_the_storage_is_refused(self) -> None:
        """`as_strided` raises if it would reach beyond the storage."""
        self.require("strided_views", "storages")
        with refused("a view beyond the storage"):
            torch.ones(4, device=self.device).as_strided((4,), (1,), 2**20)

    def test_set(self) -> None:
        """Each form of `set_` shares the given memory, and `is_set_to` agrees with CPU."""
        self.require("strided_views", "storages")

        def program(device: torch.device) -> object:
            source: Any = torch.arange(12.0).to(device)
            by_tensor, by_storage, by_geometry, emptied = (torch.ones(1, device=device) for _ in range(4))
            by_tensor.set_(source[2::3])
            by_storage.set_(source.untyped_storage())
            by_geometry.set_(source.untyped_storage(), 3, (2, 2), (1, 4))
            emptied.set_(source).set_()  # type: ignore[call-overload]
            source.add_(1)
            same = [
                by_tensor.is_set_to(other) for other in (source[2::3], source[1::3], source[2::3].clone())
            ]
            return (
                [(each, _geometry(each)) for each in (by_tensor, by_storage, by_geometry, emptied)],
                same,
                source,
            )

        self._like_cpu(program, slack=0)

    def test_resize_keeps_values_and_views(self) -> None:
        """`resize_` keeps the values, and earlier views follow the grown storage."""
        self.require("strided_views", "storages")

        def program(device: torch.device) -> object:
            tensor = torch.arange(6).to(device)
            view, tail = tensor[2:5], tensor[4:]
            tensor.resize_(50, 40).view(-1)[6:] = -1
            view.add_(100)
            grown = tensor.clone()
            tail.resize_(3000)[2:] = 5  # it needs room beyond its offset
            return grown, view, tail, tensor.resize_(2, 2), _geometry(tensor), _geometry(tail)

        self._like_cpu(program, slack=0)

    def test_resize_to_a_memory_format(self) -> None:
        """`resize_` gives the strides of the memory format asked for."""
        self.require("strided_views")
        self._like_cpu(
            lambda device: (
                torch.empty(0, device=device).resize_(2, 3, 4, 5, memory_format=torch.channels_last).stride()
            )
        )

    def test_out_of_another_size_is_resized(self) -> None:
        """An `out=` tensor of another shape is resized to the result's."""

        def program(device: torch.device) -> object:
            x = torch.arange(6.0).view(2, 3).to(device)
            outs = [torch.zeros(shape, device=device) for shape in [(1,), (3, 2), (6,), (4, 4), (0, 3)]]
            for out in outs:
                torch.add(x, 1, out=out)
            return outs, torch.add(x[:0, None], 1, out=torch.empty(0, device=device))

        self._like_cpu(program)

    def test_write_through_a_view_is_seen_by_autograd(self) -> None:
        """An in-place op on a view is part of its base's gradient."""
        self.require("autograd")

        def program(device: torch.device) -> object:
            leaf = torch.arange(6.0).to(device).requires_grad_()
            result = leaf * 2
            result.view(2, 3)[:, 1].mul_(leaf[:2])
            return torch.autograd.grad(result.square().sum(), leaf)

        self._like_cpu(program)

    def test_write_through_a_view_invalidates_a_saved_tensor(self) -> None:
        """Backward raises if a saved tensor was overwritten through a view."""
        self.require("autograd")
        result = torch.ones(4, device=self.device, requires_grad=True).exp()
        result[1:].detach().zero_()
        with refused("backward through an overwritten tensor", RuntimeError):
            result.sum().backward()

    def test_view_outlives_its_base(self) -> None:
        """A view keeps its memory after its base is freed."""
        self.require("strided_views", "storages")
        view = torch.arange(64.0).to(self.device)[32:].data
        fillers = [torch.zeros(64, device=self.device) for _ in range(8)]
        expect(not any(_shared(view, each) for each in fillers), "a live view's memory was given out again")
        self.assert_equal(view, torch.arange(32.0, 64.0))
