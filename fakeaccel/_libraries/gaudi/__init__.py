"""The opt-in stand-in for Gaudi's Python package, `habana_frameworks`."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from fakeaccel._errors import UsageError
from fakeaccel._libraries.gaudi import device_module
from fakeaccel._libraries.gaudi.importer import PACKAGE, SITE, Importer, is_stand_in
from fakeaccel._machine.state import channels
from fakeaccel._registry import Changes, patch, registry
from fakeaccel._settings import Settings, SettingsError

_WHEN = "with the Gaudi stand-in"
_importer = Importer()


def check(settings: Settings) -> None:
    """Refuse, before anything is changed, if the stand-in cannot be provided."""
    if (settings.name, settings.backend) != ("hpu", "hccl"):
        raise SettingsError(
            "the Gaudi stand-in needs the name 'hpu' and the backend 'hccl', "
            f"not {settings.name!r} and {settings.backend!r}"
        )
    if _importer not in sys.meta_path and (real := _find_real()):
        raise UsageError(
            f"a real {PACKAGE} is there already ({real}), and the stand-in would hide it. "
            "Use an environment without it, or do without the stand-in"
        )


def enable() -> None:
    """Make the stand-in importable, here and in child processes. A second call changes nothing."""
    gaudi_package.apply()
    gaudi_hub_kernels.apply()
    if not gaudi_probes.has_run:
        gaudi_probes.apply()
        gaudi_device_module.apply()
        gaudi_autocast_dtype.apply()
        registry.apply_on_import(gaudi_compile_backend)


@patch("sys", "Libraries look for Gaudi's package, and not for its device.", when=_WHEN)
def gaudi_package(module: Any, change: Changes) -> None:
    if SITE not in sys.path:
        sys.path.append(SITE)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    inherited = os.environ.get("PYTHONPATH", "")
    if SITE not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = inherited + os.pathsep + SITE if inherited else SITE
    change.claim(sys, "path", "meta_path")
    change.note("os.environ['PYTHONPATH']")


@patch("os", "Seeing a Gaudi, transformers would fetch kernels that are built for one.", when=_WHEN)
def gaudi_hub_kernels(module: Any, change: Changes) -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    change.note("os.environ['USE_HUB_KERNELS']")


@patch(
    "importlib.util",
    "An import of what the stand-in lacks must say so, where `find_spec` must return None.",
    when=_WHEN,
)
def gaudi_probes(module: Any, change: Changes) -> None:
    original = module._find_spec  # imports go to `importlib._bootstrap` for it

    def _find_spec(name: str, *args: Any) -> Any:
        try:
            return original(name, *args)
        except ModuleNotFoundError:
            if name.startswith(PACKAGE + "."):
                return None
            raise

    change.replace(module, "_find_spec", _find_spec)


@patch("torch", "Gaudi's `torch.hpu` has memory figures of its own, and a laxer `set_device`.", when=_WHEN)
def gaudi_device_module(module: Any, change: Changes) -> None:
    hpu = module.hpu
    change.replace(hpu, "set_device", device_module.set_device)
    for function in device_module.MEMORY_FUNCTIONS:
        for holder in (hpu, hpu.memory):
            change.add(holder, function.__name__, function)
    channels.alloc.attach(after=device_module.count_allocation)


@patch(
    "threading",
    "Autocast's default dtype, which each thread has its own of, is bfloat16 on Gaudi and float16 here.",
    when=_WHEN,
)
def gaudi_autocast_dtype(module: Any, change: Changes) -> None:
    original = module.Thread._bootstrap_inner

    def _bootstrap_inner(thread: Any) -> None:
        torch.set_autocast_dtype("hpu", torch.bfloat16)
        original(thread)

    change.replace(module.Thread, "_bootstrap_inner", _bootstrap_inner)
    torch.set_autocast_dtype("hpu", torch.bfloat16)
    change.note("autocast's dtype for the device")


@patch(
    "torch._dynamo.backends.registry",
    "Gaudi's package registers the compile backend that transformers picks for it.",
    when=_WHEN,
)
def gaudi_compile_backend(module: Any, change: Changes) -> None:
    def hpu_backend(graph: Any, example_inputs: Any, **options: Any) -> Any:
        return module.lookup_backend("aot_eager")(graph, example_inputs)  # options only tune Gaudi's speed

    module.register_backend(hpu_backend)
    tables = ("_BACKENDS", "_COMPILER_FNS", "_BACKEND_TAGS")
    change.claim(module, *(name for name in tables if hasattr(module, name)))


def _find_real() -> str | None:
    """Where another package of the name is, if one is imported or could be."""
    if (module := sys.modules.get(PACKAGE)) is not None:
        origin = getattr(module, "__file__", None)
        if not is_stand_in(origin):
            return origin or "in sys.modules"
    others = [entry for entry in sys.path if not is_stand_in(os.path.join(entry, PACKAGE, "__init__.py"))]
    for finder in sys.meta_path:
        spec = finder.find_spec(PACKAGE, others)
        if spec is not None and not is_stand_in(spec.origin):
            return spec.origin or ", ".join(spec.submodule_search_locations or [repr(finder)])
    return None
