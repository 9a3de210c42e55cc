"""The stores through which ranks meet, in which an in-process rank must not keep the others from running."""

from __future__ import annotations

from typing import Any

from fakeaccel._ranks.scheduler import current_rank
from fakeaccel._registry import Changes, patch


@patch("torch.distributed.rendezvous", "A rank that waits in a C++ store keeps the others from running.")
def in_process_stores(module: Any, change: Changes) -> None:
    over_network, over_file = module._create_c10d_store, module.FileStore

    def store_at(place: object, world_size: int) -> Any:
        from fakeaccel._ranks.store import store_at

        return store_at(rank, (place, world_size)) if (rank := current_rank()) else None

    def create_store(hostname: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any) -> Any:
        return store_at(port, world_size) or over_network(hostname, port, rank, world_size, *args, **kwargs)

    change.replace(module, "_create_c10d_store", create_store)
    change.replace(
        module,
        "FileStore",
        lambda path, world_size: store_at(path, world_size) or over_file(path, world_size),
    )


@patch("torch.distributed.distributed_c10d", "A rank that waits in a store of the user's blocks every rank.")
def users_stores(module: Any, change: Changes) -> None:
    from fakeaccel._ranks.store import await_keys, make_tcp_store

    stores = module.torch._C._distributed_c10d

    def get(self: Any, key: str) -> Any:
        await_keys(self, [key])
        return stores.Store.get(self, key)

    def wait(self: Any, keys: list[str], *timeout: Any) -> None:
        await_keys(self, keys, *timeout)
        stores.Store.wait(self, keys, *timeout)

    construct = stores.TCPStore.__init__
    change.replace(
        stores.TCPStore, "__init__", lambda *args, **options: make_tcp_store(construct, *args, **options)
    )
    for name in ("TCPStore", "FileStore", "HashStore", "PrefixStore"):
        if kind := getattr(stores, name, None):
            change.replace(kind, "get", get)
            change.replace(kind, "wait", wait)
