"""Random programs of streams and events, against a happens-before graph that is searched by brute force."""

import contextlib
import random

import pytest
import torch

from fakeaccel import StreamRaceError

SHAPE = 6, 12
HOST = "host"


class Graph:
    """Every step is a node, with an edge to each step that it directly follows."""

    def __init__(self):
        self.edges = [[]]
        self.last = {HOST: 0}
        self.accesses = []

    def predecessors(self, actor):
        return [self.last[HOST], self.last.get(actor, 0)]

    def step(self, actor, *after):
        self.edges.append([*self.predecessors(actor), *after])
        self.last[actor] = len(self.edges) - 1
        return self.last[actor]

    def before(self, actor):
        found, frontier = set(), self.predecessors(actor)
        while frontier:
            if (node := frontier.pop()) not in found:
                found.add(node)
                frontier += self.edges[node]
        return found

    def races(self, actor, elements, writes):
        before = self.before(actor)
        return any(
            node not in before and (writes or wrote) and elements & touched
            for node, touched, wrote in self.accesses
        )


class Program:
    """Takes each step on the device and in the graph, and `values` follow the pinned tensor's on the CPU."""

    def __init__(self, seed):
        self.random, self.graph = random.Random(seed), Graph()
        self.streams = [torch.hpu.current_stream(), torch.hpu.Stream()]
        self.events = []
        self.table = torch.zeros(SHAPE, device="hpu")
        self.numbers = torch.arange(self.table.numel()).view(SHAPE)
        self.pinned, self.values = torch.zeros(24).pin_memory(), torch.zeros(24)
        self.uploads, self.verdicts = [], set()
        torch.hpu.synchronize()

    def stream(self):
        return self.random.choice(self.streams[-4:] if self.random.random() < 0.7 else self.streams)

    def access(self, actor, elements, writes, action):
        """Whether it was allowed, which the device and the graph must agree on."""
        races = self.graph.races(actor, elements, writes)
        self.verdicts.add(races)
        with pytest.raises(StreamRaceError) if races else contextlib.nullcontext():
            with torch.hpu.stream(None if actor is HOST else actor):
                action()
            self.graph.accesses.append((self.graph.step(actor), elements, writes))
        return not races

    def new_stream(self):
        for _ in range(self.random.choice([0, 0, 7, 100])):  # their ids need not be close
            torch.hpu.Stream()
        self.streams.append(torch.hpu.Stream())

    def wait_stream(self):
        waiter, other = self.stream(), self.stream()
        waiter.wait_stream(other)
        self.graph.step(waiter, self.graph.step(other))

    def record(self):
        stream = self.stream()
        self.events.append((stream.record_event(), self.graph.step(stream)))

    def wait_event(self):
        if self.events:
            stream, (event, node) = self.stream(), self.random.choice(self.events)
            stream.wait_event(event)
            self.graph.step(stream, node)

    def synchronize(self):
        if (choice := self.random.random()) < 0.1:
            torch.hpu.synchronize()
            self.graph.step(HOST, *self.graph.last.values())
        elif choice < 0.6 and self.events:
            event, node = self.random.choice(self.events)
            self.random.choice([event.synchronize, event.query])()
            self.graph.step(HOST, node)
        else:
            (stream := self.stream()).synchronize()
            self.graph.step(HOST, self.graph.step(stream))

    def slice(self, length):
        start, step = self.random.randrange(length), self.random.choice([1, 1, 2, 3])
        return slice(start, start + self.random.choice([1, 1, 1, 2, 3, length]), step)

    def touch_a_view(self):
        shape = self.random.choice([SHAPE, SHAPE, (72,), (3, 4, 6)])
        where, writes = tuple(map(self.slice, shape)), self.random.random() < 0.5
        view, elements = self.table.view(shape)[where], self.numbers.view(shape)[where]
        self.access(
            self.stream(), set(elements.flatten().tolist()), writes, view.zero_ if writes else view.sum
        )

    def touch_by_index(self):
        where, dim = tuple(map(self.slice, SHAPE)), self.random.randrange(2)
        view, numbers = self.table[where], self.numbers[where]
        chosen = self.random.choices(range(view.shape[dim]), k=2)
        index = torch.tensor(self.random.choices(chosen, k=self.random.choice([1, 2, 20])))
        read, write = self.random.choice(
            [
                (lambda x, i: x.index_select(dim, i), lambda x, i: x.index_fill_(dim, i, 0)),
                (lambda x, i: x.take(-1 - i), lambda x, i: x.put_(-1 - i, x.new_zeros(len(i)))),
                (
                    lambda x, i: x.gather(dim, i.unsqueeze(1 - dim)),
                    lambda x, i: x.scatter_(dim, i.unsqueeze(1 - dim), 0),
                ),
                (
                    lambda x, i: x.movedim(dim, 1)[:, i],
                    lambda x, i: x.movedim(dim, 0).index_put_((i,), x.new_zeros(())),
                ),
            ]
        )
        writes = self.random.random() < 0.5
        self.access(
            self.stream(),
            set(read(numbers, index).flatten().tolist()),
            writes,
            lambda: (write if writes else read)(view, index.to("hpu", non_blocking=True)),
        )

    def window(self):
        start = self.random.randrange(len(self.pinned))
        where = slice(start, start + self.random.choice([1, 2, 5, 12]))
        return self.pinned[where], self.values[where], {(HOST, each) for each in range(24)[where]}

    def upload(self):
        (window, values, elements), uploads = self.window(), []
        if self.access(
            self.stream(), elements, False, lambda: uploads.append(window.to("hpu", non_blocking=True))
        ):
            self.uploads.append((uploads[0], values.tolist()))

    def download(self):
        (window, values, elements), value = self.window(), float(len(self.graph.edges))

        def action():
            window.copy_(torch.full(window.shape, value, device="hpu"), non_blocking=True)

        if self.access(self.stream(), elements, True, action):
            values.fill_(value)

    def touch_on_the_host(self):
        window, values, elements = self.window()
        if self.random.random() < 0.5:
            if self.access(HOST, elements, True, lambda: window.add_(1)):
                values.add_(1)
        elif self.access(HOST, elements, False, window.sum):
            assert window.tolist() == values.tolist()

    def run(self, accesses):
        orders = [self.new_stream, self.record, self.wait_event, self.wait_stream, self.synchronize]
        weights = [2, 2, 2, self.random.choice([1, 10]), self.random.choice([0, 0.3, 2])]
        for step in self.random.choices(
            orders + accesses, weights + [12 / len(accesses)] * len(accesses), k=250
        ):
            step()
        torch.hpu.synchronize()
        assert self.verdicts == {False, True}


@pytest.mark.parametrize("seed", range(16))
def test_device_memory_races_exactly_where_the_graph_has_no_path(seed):
    program = Program(seed)
    program.run([program.touch_a_view, program.touch_a_view, program.touch_by_index])


@pytest.mark.parametrize("seed", range(12))
def test_pinned_memory_races_exactly_where_the_graph_has_no_path(seed):
    program = Program(seed)
    program.run([program.upload, program.upload, program.download, program.touch_on_the_host])
    assert program.pinned.tolist() == program.values.tolist()
    assert [each.tolist() for each, _ in program.uploads] == [values for _, values in program.uploads]
