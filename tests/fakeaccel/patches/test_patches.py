import json
from pathlib import Path

import pytest

from fakeaccel import UnsupportedError
from fakeaccel import _registry as registry
from fakeaccel._patches import PATCHES
from tests.support import run_python

ROOT = Path(__file__).parents[3]


def test_every_patch_works_and_is_still_needed():
    result = run_python(
        f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        from tests.fakeaccel.patches.trials import PATCHES, main
        print(*(patch.name for patch in PATCHES))
        sys.stdout.flush()
        main()
        """,
        timeout=900,
    )
    names, outcomes = result.stdout.splitlines()
    # For each patch: whether its probe passes with it, and without it.
    assert json.loads(outcomes) == {name: [True, False] for name in names.split()}, result.stderr


def test_a_torch_that_lacks_what_a_patch_needs_is_named(monkeypatch):
    monkeypatch.setattr(registry, "PATCHES", list(PATCHES))

    def example(module):
        return module.vanished

    with pytest.raises(UnsupportedError, match=r"patch 'example' relies on: .* no attribute 'vanished'"):
        registry.patch_late("json", "An example.", example)


def test_the_manual_lists_every_patch_with_its_reason():
    page = (ROOT / "docs" / "architecture.md").read_text()
    ours = [patch for patch in PATCHES if patch.apply.__module__.startswith("fakeaccel._patches")]
    assert [
        patch.name for patch in ours if f"| `{patch.name}` | `{patch.target}` | {patch.reason} |" not in page
    ] == []
