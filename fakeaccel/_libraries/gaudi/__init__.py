"""The opt-in stand-in for Gaudi's Python package, `habana_frameworks`."""

from __future__ import annotations

import os
import sys
from typing import Any

from fakeaccel import _registry as registry
from fakeaccel._errors import UsageError
from fakeaccel._libraries.gaudi.importer import PACKAGE, SITE, Importer, is_stand_in
from fakeaccel._settings import Settings, SettingsError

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
    if SITE not in sys.path:
        sys.path.append(SITE)
    inherited = os.environ.get("PYTHONPATH", "")
    if SITE not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = inherited + os.pathsep + SITE if inherited else SITE
    # Seeing a Gaudi, transformers would otherwise fetch kernels that are built for one.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
        registry.patch_late(
            "torch._dynamo.backends.registry",
            "Gaudi's package registers the compile backend that transformers picks for it.",
            gaudi_compile_backend,
        )


def gaudi_compile_backend(module: Any) -> None:
    def hpu_backend(graph: Any, example_inputs: Any, **options: Any) -> Any:
        return module.lookup_backend("aot_eager")(graph, example_inputs)  # options only tune Gaudi's speed

    module.register_backend(hpu_backend)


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
