"""Defects in copies, generators, serialization, streams and collectives."""

import torch

from ci.mutation.planting import as_if_contiguous, mutant, replace_kernel, without_offset, wrap
from fakeaccel._collectives import arithmetic
from fakeaccel._collectives.group import Group
from fakeaccel._collectives.work import Work
from fakeaccel._identity import identity
from fakeaccel._machine.generators import DeviceGenerator
from fakeaccel._module.streams import Event, Stream
from fakeaccel._ops import copies, library

copy = mutant("copies", "copies/*")
generator = mutant("generators", "random/*")
serialization = mutant("serialization", "serialization/*")
stream = mutant("streams", "streams/*")
collective = mutant("collectives", "collectives/*")


def replace_copy(defect):
    def whole(right, source, target, non_blocking=False):
        defect(right, source, target, non_blocking)
        return target

    wrap(copies, "copy_from", whole)
    library.register("_copy_from", copies.copy_from)


@copy
def download_ignores_the_storage_offset():
    replace_copy(lambda right, a, b, flag: right(without_offset(a) if b.is_cpu else a, b, flag))


@copy
def upload_writes_a_strided_target_as_contiguous():
    replace_copy(lambda right, a, b, flag: right(a, as_if_contiguous(b) if a.is_cpu else b, flag))


@copy
def copy_on_the_device_drops_the_conj_bit():
    replace_copy(lambda right, a, b, flag: right(a.conj() if a.is_conj() and not b.is_cpu else a, b, flag))


@copy
def cast_to_bool_truncates_first():
    def defect(right, a, b, flag):
        right(a.trunc() if a.is_floating_point() and b.dtype is torch.bool else a, b, flag)

    replace_copy(defect)


@copy
def large_download_loses_its_last_chunk():
    def defect(right, a, b, flag):
        right(a, b, flag)
        if b.is_cpu and b.dim() == 1 and b.nbytes > 2**20:
            b[len(b) // 2**18 * 2**18 :] = 0

    replace_copy(defect)


@copy
def non_blocking_upload_reads_its_source_late():
    pending = []

    def to_copy(source, **options):
        if pending:
            copies.copy_from(*pending.pop())
        target = copies.to_copy(source, **options)
        if source.is_cpu and options.get("non_blocking"):
            pending.append((source, target))
        return target

    library.register("_to_copy", to_copy)


@mutant("copies", "views/*")
def unfold_returns_a_copy():
    right = library.kernel_at("unfold", "CPU")
    library.register("unfold", lambda x, *args: right(x, *args).clone())


@mutant("copies", "modules/to_*")
def moving_a_module_unties_its_weights():
    for key in (identity.key(), identity.key("Autograd")):
        library.register("_has_compatible_shallow_copy_type", lambda a, b: a.device == b.device, key)


@generator
def generator_does_not_advance():
    wrap(DeviceGenerator, "next_engine", lambda right, self: right(self.clone_state()))


@generator
def reseeding_keeps_the_offset():
    def defect(right, self, seed):
        offset = self.get_offset()
        return right(self, seed).set_offset(offset)

    wrap(DeviceGenerator, "manual_seed", defect)


@generator
def set_state_restores_only_the_seed():
    wrap(DeviceGenerator, "set_state", lambda right, self, state: right(self, state).set_offset(0))


@generator
def exponential_draws_from_the_cpu_generator():
    replace_kernel("exponential_", lambda right, x, *args, generator=None: right(x, *args))


@generator
def normal_takes_its_deviation_for_a_variance():
    replace_kernel("normal_", lambda right, x, mean=0.0, std=1.0, **g: right(x, mean, std**0.5, **g))


@generator
def uniform_restarts_in_each_block():
    def defect(right, x, *args, **g):
        right(x, *args, **g)
        return x.copy_(x[torch.arange(len(x)) % 4096]) if x.dim() == 1 else x

    replace_kernel("uniform_", defect)


@mutant("generators", "multi_device/*")
def seeding_reaches_only_the_first_device():
    torch.hpu.manual_seed_all = torch.hpu.manual_seed


@serialization
def loading_leaves_tensors_on_cpu():
    name = torch._C._get_privateuse1_backend_name()
    torch.serialization.register_package(
        1, lambda _: None, lambda storage, at: storage if name in at else None
    )


@mutant("serialization", "multi_device/*")
def saving_forgets_the_index():
    def tag(storage):
        return f"{storage.device.type}:0" if storage.device.index else None

    torch.serialization.register_package(1, tag, lambda storage, at: None)


@serialization
def saving_parts_views_from_their_base():
    wrap(
        torch.Tensor,
        "_reduce_ex_internal",
        lambda right, x, protocol: right(
            x if x.is_cpu else x.detach().clone().requires_grad_(x.requires_grad), protocol
        ),
    )


@serialization
def deepcopy_shares_the_storage():
    wrap(
        torch.UntypedStorage, "clone", lambda right, self: right(self) if self.device.type == "cpu" else self
    )


@stream
def wait_stream_does_nothing():
    Stream.wait_stream = lambda self, other: None


@stream
def event_records_on_the_current_stream():
    wrap(Event, "record", lambda right, self, stream=None: right(self))


@stream
def event_keeps_its_first_record():
    wrap(Event, "record", lambda right, self, stream=None: self._timeline or right(self, stream))


@stream
def event_synchronize_returns_at_once():
    Event.synchronize = lambda self: None


@stream
def leaving_a_stream_goes_to_the_default_one():
    wrap(Stream, "__exit__", lambda right, self, *error: torch.hpu.set_stream(torch.hpu.default_stream()))


@stream
def record_stream_does_nothing():
    library.register("record_stream", lambda tensor, stream: None)


def replace_reduction(defect):
    wrap(arithmetic, "reduce", defect)


@collective
def average_is_a_sum():
    replace_reduction(lambda right, parts, dtype, op: right(parts, dtype, "SUM" if op == "AVG" else op))


@collective
def reduction_skips_the_tail_of_an_odd_size():
    def defect(right, parts, dtype, op):
        total, whole = right(parts, dtype, op), len(parts[0]) // 128 * 128
        return total[:whole] + parts[0][whole:] if whole else total

    replace_reduction(defect)


@collective
def reduction_needs_a_power_of_two_ranks():
    replace_reduction(lambda right, parts, *args: right(parts[: 1 << (len(parts).bit_length() - 1)], *args))


@collective
def max_compares_floats_as_integers():
    def defect(right, parts, dtype, op):
        return right(parts, torch.int32 if (op, dtype) == ("MAX", torch.float32) else dtype, op)

    replace_reduction(defect)


@collective
def broadcast_is_always_from_rank_zero():
    def defect(right, group, name, arguments, *rest):
        return right(group, name, arguments | ({"root_rank": 0} if name == "broadcast_" else {}), *rest)

    wrap(Group, "submit", defect)


@collective
def all_gather_puts_its_own_part_first():
    def defect(calls):
        return lambda rank: [call.inputs[0] for call in (*calls[rank:], *calls[:rank])]

    arithmetic.COLLECTIVES["all_gather"] = defect


@collective
def wait_does_not_order_the_stream():
    def defect(right, self, timeout=None):
        stream, self.stream = self.stream, None
        try:
            return right(self, timeout)
        finally:
            self.stream = stream

    wrap(Work, "wait", defect)
