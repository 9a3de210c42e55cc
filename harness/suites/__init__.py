"""The built-in suites. Inherit from one, and name your class in `DeviceHarness.suites`, to change it."""

from harness.suites._autocast import Autocast
from harness.suites._collectives import Collectives
from harness.suites._compile import Compile
from harness.suites._copies import Copies
from harness.suites._ddp import DDP
from harness.suites._ddp_hooks import DDPHooks
from harness.suites._default_backend import DefaultBackend
from harness.suites._errors import Errors
from harness.suites._factories import Factories
from harness.suites._functional_collectives import FunctionalCollectives
from harness.suites._memory import Memory
from harness.suites._modules import Modules
from harness.suites._multi_device import MultiDevice
from harness.suites._ops import Ops
from harness.suites._optimizers import Optimizers
from harness.suites._profiler import Profiler
from harness.suites._random import Random
from harness.suites._registration import Registration
from harness.suites._serialization import Serialization
from harness.suites._sharding import Sharding
from harness.suites._streams import Streams
from harness.suites._training import Training
from harness.suites._views import Views

__all__ = [
    "DDP",
    "Autocast",
    "Collectives",
    "Compile",
    "Copies",
    "DDPHooks",
    "DefaultBackend",
    "Errors",
    "Factories",
    "FunctionalCollectives",
    "Memory",
    "Modules",
    "MultiDevice",
    "Ops",
    "Optimizers",
    "Profiler",
    "Random",
    "Registration",
    "Serialization",
    "Sharding",
    "Streams",
    "Training",
    "Views",
]

# Foundations first, so that a run which stops early has tested what the rest depends on.
_IN_ORDER = (
    Registration,
    Factories,
    Copies,
    Views,
    Serialization,
    Random,
    Streams,
    Memory,
    MultiDevice,
    Autocast,
    Optimizers,
    Training,
    Profiler,
    Compile,
    Ops,
    Modules,
    Errors,
    DefaultBackend,
    Collectives,
    FunctionalCollectives,
    DDP,
    DDPHooks,
    Sharding,
)
