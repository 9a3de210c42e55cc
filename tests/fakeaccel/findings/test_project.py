"""`[tool.fakeaccel]`."""

import pytest

from fakeaccel import FakeAccelError
from fakeaccel._findings.project import load
from tests.fakeaccel.findings.conftest import run_pytest


@pytest.fixture
def loaded(tmp_path):
    def loaded(table):
        (tmp_path / "pyproject.toml").write_bytes(f"\ufeff[tool.fakeaccel]\r\n{table}\r\n".encode())
        return load(tmp_path)

    return loaded


@pytest.mark.parametrize(
    ("keys", "matches"),
    [
        ("kind = ' Race'", True),
        ("kind = 'sync'", False),
        ("path = 'shop/layers/base.py'", True),
        ("path = './shop/'", True),
        ("path = 'shop\\layers'", True),
        ("path = 'shop/*.py'", True),
        ("path = '**/shop/**/layers'", True),
        ("path = 'sho'", False),
        ("path = 'base.py'", False),
        ("module = 'shop'", True),
        ("module = 'shop.layers.*'", True),
        ("module = 'shop.layer'", False),
        ("module = 'shop', kind = 'sync'", False),
    ],
)
def test_what_an_ignore_matches(loaded, keys, matches):
    [ignore] = loaded(f"ignore = [{{ {keys}, reason = 'why' }}]").ignores
    assert ignore.matches("race", "shop/layers/base.py", "shop.layers.base") is matches


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("ignores = []", "unknown key 'ignores': choose from ignore, rank_local$"),
        ("keep-going = true", "fakeaccel_keep_going among pytest's"),
        ("ignore = 'race'", "ignore must be a list"),
        ("ignore = ['race']", "ignore number 1: write it as"),
        ("ignore = [{ kind = 'race' }]", "needs a reason"),
        ("ignore = [{ kind = 'race', reason = ' ' }]", "reason must be some text"),
        ("ignore = [{ reason = 'why' }]", "needs a kind, a path or a module"),
        ("ignore = [{ kind = 'races', reason = 'why' }]", "'races': choose from placement, race, sync"),
        ("ignore = [{ file = 'a.py', reason = 'why' }]", "'file': choose from kind, path, module, reason"),
        ("ignore = [{ path = '/a.py', reason = 'why' }]", "must start from the project's folder"),
        ("ignore = [{ module = 'a/b.py', reason = 'why' }]", "module must be a name"),
        ("rank_local = ['shop.state']", "takes 'module:attribute'"),
        ("ignore = [", "cannot read .*pyproject.toml"),
    ],
)
def test_a_mistake_is_named(loaded, table, message):
    with pytest.raises(FakeAccelError, match=message):
        loaded(table)


def test_the_command_and_pytest_refuse_it_in_one_message(cli, write):
    write("[tool.fakeaccel]\nignored = []", "pyproject.toml")
    for result, status in ((cli("run", write("")), 2), (run_pytest(cli), 4)):
        assert (
            result.returncode == status
            and "choose from ignore" in result.stderr
            and "Traceback" not in result.stderr
        )


def test_an_ignore_lets_the_program_go_on_and_leaves_the_rest(cli, write, project, found, device):
    write("[tool.fakeaccel]\nignore = [{ path = 'shop', reason = 'why' }]", "pyproject.toml")
    script = write(f"import torch, train\ntorch.ones(2, device='{device}') + torch.ones(2)")
    result = cli("run", "--report", "report.json", script)
    assert (result.returncode, result.stdout, found()) == (1, "[6.0, 6.0]\n", [("script.py", 2, 1)])


def test_rank_local_holds_for_the_command_and_pytest(cli, write):
    write("[tool.fakeaccel]\nrank_local = ['state:SEEN']", "pyproject.toml")
    write("SEEN = []", "state.py")
    script = write(
        """
        import fakeaccel, state

        def test_it():
            assert fakeaccel.spawn(lambda rank: state.SEEN.append(rank) or state.SEEN) == [[0], [1]]

        if __name__ == "__main__":
            test_it()
        """,
        "test_state.py",
    )
    assert cli("run", script).returncode == run_pytest(cli).returncode == 0
