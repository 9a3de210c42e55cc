"""Random calls of every collective, which run on any device and know their own results."""

import dataclasses
import functools

import torch
import torch.distributed as dist

SIZES = (0, 1, 31, 32, 33)
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather", "scatter"),
    *("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "ring"),
)
_FOLDS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}


@dataclasses.dataclass
class Call:
    name: str
    size: int
    reduction: str
    root: int
    data: torch.Tensor = dataclasses.field(repr=False)  # by rank, then by the rank that a row is for
    splits: list[list[int]]

    def expected(self, rank):
        data, total = self.data, functools.reduce(_FOLDS[self.reduction], self.data)
        match self.name:
            case "all_reduce":
                return total[0]
            case "reduce" | "gather" if rank != self.root:
                return None
            case "reduce":
                return total[0]
            case "broadcast":
                return data[self.root, 0]
            case "all_gather" | "all_gather_into_tensor" | "gather":
                return data[:, 0]
            case "scatter":
                return data[self.root, rank]
            case "reduce_scatter" | "reduce_scatter_tensor":
                return total[rank]
            case "ring":
                return data[rank - 1, 0]
        return torch.cat([rows[rank, : sizes[rank]] for rows, sizes in zip(data, self.splits, strict=True)])

    def start(self, device, async_op):
        """Make the call. Returns its works, and the tensor that will hold its result."""
        rank, count, op = dist.get_rank(), len(self.data), getattr(dist.ReduceOp, self.reduction)
        rows, at_root = self.data[rank].to(device, copy=True), rank == self.root
        own, one, many = rows[0], torch.empty_like(rows[0]), torch.empty_like(rows)
        sent = [row[:size] for row, size in zip(rows, self.splits[rank], strict=True)]
        incoming = [sizes[rank] for sizes in self.splits]
        received = rows.new_empty(sum(incoming))
        if self.name == "ring":
            ops = [
                dist.P2POp(dist.isend, own, (rank + 1) % count),
                dist.P2POp(dist.irecv, one, (rank - 1) % count),
            ]
            return dist.batch_isend_irecv(ops), one
        result, *arguments = {
            "all_reduce": (own, own, op),
            "reduce": (own if at_root else None, own, self.root, op),
            "broadcast": (own, own, self.root),
            "all_gather": (many, list(many), own),
            "all_gather_into_tensor": (many, many.flatten(), own),
            "gather": (many if at_root else None, own, list(many) if at_root else None, self.root),
            "scatter": (one, one, list(rows) if at_root else None, self.root),
            "reduce_scatter": (one, one, list(rows), op),
            "reduce_scatter_tensor": (one, one, rows.flatten(), op),
            "all_to_all": (received, list(received.split(incoming)), sent),
            "all_to_all_single": (received, received, torch.cat(sent), incoming, self.splits[rank]),
        }[self.name]
        work = getattr(dist, self.name)(*arguments, async_op=async_op)
        return [work] if async_op else [], result


def random_calls(rng, nprocs, names=COLLECTIVES, exact=False):
    """With `exact`, the values are small whole numbers, whose sums do not depend on their order."""
    calls = []
    for name in names:
        for size in SIZES:
            dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64])
            data = 2 * torch.randn(nprocs, nprocs, size, generator=torch.Generator().manual_seed(len(calls)))
            data = data.clamp(-4, 4).round() if exact else data
            splits = [[rng.randint(0, size) for _ in range(nprocs)] for _ in range(nprocs)]
            calls.append(
                Call(name, size, rng.choice(list(_FOLDS)), rng.randrange(nprocs), data.to(dtype), splits)
            )
    rng.shuffle(calls)
    return calls


def run_calls(calls, device, async_op=False):
    """This rank's result of each call. Asynchronous ones are all in flight at once."""
    started = []
    for call in calls:
        works, result = call.start(device, async_op)
        while works and not async_op:
            works.pop().wait()
        started.append((works, result))
    for works, _ in started:
        for work in works:
            work.wait()
    return [None if result is None else result.cpu() for _, result in started]
