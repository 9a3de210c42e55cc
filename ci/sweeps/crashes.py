"""Call torch's public callables and aten's ops with device arguments, and report any that kill or hang.

A call that kills CPU torch too is not counted, unless it uses a freed storage. An internal assertion
that only the device meets is reported as well, and so is a sign that torch has looked for a real GPU.
"""

import argparse
import fnmatch
import itertools
import mmap
import os
import re
import signal
import sys
import tempfile
import warnings

import torch

import fakeaccel
from fakeaccel._identity import identity

SIGNS = re.compile(
    "INTERNAL ASSERT|CUDA (driver|error)|no NVIDIA driver|ATen_cuda|kernel for cuda|not compiled with CUDA"
)


def freed(device):
    tensor = torch.ones(300, 300, device=device)
    tensor.untyped_storage().resize_(0)
    return tensor


VALUES = {
    "matrix": lambda device: torch.eye(2, device=device),
    "vector": lambda device: torch.ones(2, device=device),
    "scalar": lambda device: torch.ones((), device=device),
    "batch": lambda device: torch.ones(2, 2, 2, device=device),
    "images": lambda device: torch.ones(2, 2, 2, 2, device=device),
    "indices": lambda device: torch.tensor([0, 1], device=device),
    "mask": lambda device: torch.tensor([True, False], device=device),
    "complex": lambda device: torch.eye(2, dtype=torch.complex64, device=device),
    "nothing": lambda device: torch.ones(0, device=device),
    "sparse": lambda device: torch.eye(2, device=device).to_sparse(),
    "csr": lambda device: torch.eye(2, device=device).to_sparse_csr(),
    "host": lambda device: torch.eye(2),
    "freed": freed,
    "tensors": lambda device: [torch.eye(2, device=device), torch.eye(2, device=device)],
    "storage": lambda device: torch.ones(4, device=device).untyped_storage(),
    "host storage": lambda device: torch.ones(4).untyped_storage(),
    "empty storage": lambda device: freed(device).untyped_storage(),
    "device": torch.device,
    "stream": torch.Stream,
    "dtype": lambda device: torch.float32,
    "function": lambda device: max,
    **{repr(each): (lambda device, each=each: each) for each in (0, 1, -1, 0.5, False, None, (1,), (2, 2))},
}
DENSE = ("matrix", "vector", "scalar", "batch", "images", "indices", "complex", "nothing", "freed")
# What to try for each type in an op's schema.
BY_TYPE = {
    "int": "1",
    "float": "0.5",
    "bool": "False",
    "number": "1",
    "Device": "device",
    "Storage": "storage",
    "List[int]": "(1,)",
    "List[Tensor]": "tensors",
    "List[number]": "(2, 2)",
    "Stream": "stream",
}


def python_calls(bound):
    """Argument names for a callable without a schema. A last one with an equals sign is a keyword."""
    firsts = bound or VALUES
    if not bound:
        yield ()
        yield ("device=",)
    for first in firsts:
        yield (first,)
        yield first, "device="
        seconds = VALUES if bound or first in ("matrix", "freed", "storage") else (first, "1")
        yield from ((first, second) for second in seconds)
        yield from ((first, *rest) for rest in ((first, first), ("0", "indices"), ("0", "0"), ("1", "(1,)")))


def op_calls(op):
    required = [each for each in op._schema.arguments if not each.has_default_value()]
    for kind, first in (
        *zip(DENSE, DENSE, strict=True),
        *itertools.product(("matrix",), ("sparse", "csr", "host")),
    ):
        names, tensors = [], itertools.chain([first], itertools.repeat(kind))
        for argument in required:
            name = (
                next(tensors) if str(argument.type) == "Tensor" else BY_TYPE.get(str(argument.type), "None")
            )
            names.append(f"{argument.name}={name}" if argument.kwarg_only else name)
        yield tuple(names)


def targets():
    tensors = ("matrix", "indices", "complex", "sparse", "csr", "freed")
    for prefix, owner, bound in (
        ("torch", torch, ()),
        ("Tensor", torch.Tensor, tensors),
        ("UntypedStorage", torch.UntypedStorage, ("storage", "empty storage")),
        ("accelerator", torch.accelerator, ()),
        (identity.name, torch.get_device_module(identity.name), ()),
    ):
        for name in dir(owner):
            public = not name.startswith("_") or (bound and name.endswith("__"))
            if public and callable(function := getattr(owner, name, None)):
                yield f"{prefix}.{name}", function, list(python_calls(bound))
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not packet.startswith("_"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            yield f"aten.{packet}.{overload or 'default'}", op, list(op_calls(op))


def call(function, names, device):
    args = [VALUES[name](device) for name in names if "=" not in name]
    keywords = (name.split("=") for name in names if "=" in name)
    result = function(*args, **{key: VALUES[name or key](device) for key, name in keywords})
    if isinstance(result, torch.Tensor | torch.UntypedStorage):
        result.cpu()


def first_death(function, calls, start, device):
    """The position of the first call from `start` that ends a fork, and how it ended; or None."""
    progress = mmap.mmap(-1, 8)
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        how = signal.Signals(-status).name if status < 0 else "internal assertion or driver"
        return (int.from_bytes(progress, "little"), how) if status else None
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    for position in range(start, len(calls)):
        progress[:] = position.to_bytes(8, "little")
        signal.alarm(30)
        try:
            call(function, calls[position], device)
        except BaseException as error:
            if SIGNS.search(str(error)) or isinstance(error, SystemError):
                os._exit(1)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="callables to try, as in 'Tensor.*'")
    parser.add_argument("--cuda", action="store_true", help="with the fake as CUDA")
    parser.add_argument("--device", help="by default the first")
    options = parser.parse_args()
    fakeaccel.install(cuda=options.cuda)
    options.device = options.device or f"{identity.name}:0"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tried = deaths = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, function, calls in targets():
            if not any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
                continue
            tried, start = tried + len(calls), 0
            while death := first_death(function, calls, start, options.device):
                position, how = death
                names, start = calls[position], position + 1
                twin = tuple(each.replace("freed", "matrix") for each in names) if "SIG" in how else names
                if not first_death(function, [twin], 0, "cpu"):
                    deaths += 1
                    print(f"{how}: {name}({', '.join(names)})", flush=True)
    print(f"{tried:,} calls, {deaths} deaths")
    return int(deaths > 0 or not tried)


if __name__ == "__main__":
    sys.exit(main())
