"""Mixed devices in the calls that OpInfo does not make. A name that starts with `host` is on the CPU."""

from __future__ import annotations

import itertools

from tests.hardware.probes import Questions, snippets
from tests.hardware.targets import Target

_SET_UP = """
host, host_scalar, host_pair = torch.ones(4), torch.tensor(2.0), torch.ones(2)
host_indices, host_index, host_mask = torch.tensor([0, 2]), torch.tensor(1), torch.tensor([1, 0, 1, 0]).bool()
host_flag, host_grid, host_single = torch.tensor(True), torch.ones(4, 4), torch.ones(1)
for name in [name for name in globals() if name.startswith("host_")]:
    globals()[name.removeprefix("host_")] = globals()[name].to(device)
x = host.to(device)
"""


def indexing(target: Target) -> Questions:
    tables, homes = ("x", "host"), ("", "host_")
    keys = [home + name for name in ("indices", "index", "mask", "flag") for home in homes]
    values = ["1", *(home + name for name in ("scalar", "single", "pair") for home in homes)]
    lines = [f"{table}[{key}]" for table in tables for key in keys]
    for table, key, value in itertools.product(tables, keys, values):
        if "pair" not in value or key.endswith(("indices", "mask")):
            lines.append(f"{table}[{key}] = {value}")
            if value != "1" and key.endswith(("indices", "mask")):
                lines.append(f"{table}.index_put_(({key},), {value}, accumulate=True)")
    for grid, first, second in itertools.product(homes, homes, homes):
        lines.append(f"{grid}grid[{first}indices, {second}indices]")
        lines.append(f"{grid}grid[{first}indices, {second}mask] = 1")
    yield from snippets.ask(target, _SET_UP, lines, snippets.runs)


def scalars(target: Target) -> Questions:
    lines = """
        host.fill_(scalar)
        x.fill_(host_scalar)
        x.fill_(host_single)
        host.masked_fill_(host_mask, scalar)
        host.masked_fill(host_mask, scalar)
        host.index_fill_(0, host_indices, scalar)
        x.masked_fill(host_flag, 1)
        host_scalar.masked_fill(mask, 1)
        host + scalar
        host_scalar + scalar
        host_scalar.add_(scalar)
        torch.add(host_scalar, host_scalar, out=scalar)
        torch.sin(host_scalar, out=scalar)
        torch.equal(scalar, host_scalar)
        torch.allclose(scalar, host_scalar)
        torch.isclose(x, host_scalar)
        x.clamp(max=host_scalar)
        x.clamp(host_scalar, host_scalar)
        x.clamp(scalar, host_scalar)
        x.clamp_(min=host_scalar)
        x.clamp_min(host_scalar)
        x.clamp_max(host_scalar)
        x.clamp(0, host_scalar)
        torch.logaddexp(x, host_scalar)
        torch.nextafter(x, host_scalar)
        torch.where(host_flag, x, x)
        torch.where(mask, host_scalar, host_scalar)
        torch.where(host_flag, host_scalar, x)
        torch.where(host_mask, x, x)
        torch.lerp(x, x, host_scalar)
        torch.addcmul(x, host_scalar, host_scalar)
        torch.addcmul(x, x, x, value=host_scalar)
        torch.stack([scalar, host_scalar])
        torch.cat([x, torch.empty(0)])
        torch.cat([torch.empty(0), x])
        x + torch.empty(0, 4)
        torch.normal(x, host_scalar)
        torch.normal(host_scalar, x)
        x.bernoulli_(host / 2)
        x.bernoulli_(host_scalar / 4)
        host.bernoulli_(x / 2)
        torch.binomial(x, host_scalar / 4)
        torch.linspace(host_scalar, scalar, 3, device=device)
        torch.arange(scalar)
        x.repeat_interleave(host_index)
        x.repeat_interleave(host_mask.long())
        x.tensor_split(indices)
        x.tensor_split(host_indices)
        x.narrow(0, index, 1)
        x.quantile(host_scalar / 4)
        torch.searchsorted(x, host_scalar)
        torch.isin(x, host_scalar)
        torch.isin(x, host)
        F.cross_entropy(grid, mask.long(), weight=host)
        F.binary_cross_entropy_with_logits(x, x, pos_weight=host_scalar)
        F.binary_cross_entropy(x, x, weight=host_scalar)
        F.embedding(host_indices, grid)
        F.embedding(host_index, grid)
        F.linear(grid, grid, host)
        F.linear(grid, grid, host_scalar)
        nn.utils.rnn.pack_padded_sequence(grid[:, :2], indices.flip(0) + 1)
        torch.sparse_coo_tensor(host_indices[None], pair, (4,))
        x.requires_grad_().sum().backward(host_scalar)
        (x * host_scalar.requires_grad_()).sum().backward()
        x.grad = host
    """
    yield from snippets.ask(target, _SET_UP, lines, snippets.runs)


def optimizers(target: Target) -> Questions:
    lines = """
        torch._foreach_mul_([x], host_scalar)
        torch._foreach_div_([x], host_scalar)
        torch._foreach_add_([x], host_scalar, alpha=1)
        torch._foreach_mul_([host], scalar)
        torch._foreach_add_([x], [host_scalar])
        torch._foreach_add_([x, host], [x, host])
        torch._foreach_copy_([x], [host])
        torch._foreach_addcmul_([x], [x], [x], host_single)
        torch._foreach_addcmul_([x], [x], [x], single)
        torch._amp_foreach_non_finite_check_and_unscale_([x], single, host_single)
        torch._amp_foreach_non_finite_check_and_unscale_([x], host_single, single)
        torch._amp_foreach_non_finite_check_and_unscale_([x], single, host_scalar)
        torch._amp_update_scale_(single, index.int(), host_single, 2, 0.5, 3)
        step("Adam", fused=True, lr=host_scalar)
        step("Adam", fused=True, lr=scalar)
        step("AdamW", fused=True, lr=host_single)
        step("SGD", fused=True, lr=host_scalar)
        step("Adagrad", fused=True, lr=host_scalar)
        step("Adam", foreach=True, lr=host_scalar)
        step("Adam", foreach=False, lr=scalar)
    """
    set_up = """
def step(name, **options):
    x.grad = x.clone()
    getattr(torch.optim, name)([x], **options).step()
"""
    yield from snippets.ask(target, _SET_UP + set_up, lines, snippets.runs)
