"""Futures, which a C++ backend would tie to its streams."""

from __future__ import annotations

from typing import Any

from fakeaccel._bridge.dynamo import hide_from_dynamo
from fakeaccel._collectives import future_order, futures
from fakeaccel._registry import Changes, patch


@patch(
    "torch.futures", "A future orders no stream of a Python device, and waiting for one blocks every rank."
)
def device_futures(module: Any, change: Changes) -> None:
    future: Any = module.Future.__base__
    wait, then, add_done_callback = future.wait, future.then, future.add_done_callback

    def wait_in_order(self: Any) -> Any:
        futures.await_done(self)
        value = wait(self)
        future_order.follow(value)
        return value

    def then_in_order(self: Any, callback: Any) -> Any:
        return then(self, future_order.ordered(callback))

    def add_callback_in_order(self: Any, callback: Any) -> None:
        add_done_callback(self, future_order.ordered(callback))

    change.replace(future, "wait", hide_from_dynamo(wait_in_order))
    change.replace(future, "then", hide_from_dynamo(then_in_order))
    change.replace(future, "add_done_callback", hide_from_dynamo(add_callback_in_order))
