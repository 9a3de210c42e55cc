import os

import pytest
import torch

import fakeaccel
from fakeaccel._install import registration, requirements
from fakeaccel._settings import Settings, decode
from tests.support import run_python


def test_importing_changes_nothing_and_installing_stays_light():
    run_python(
        """
        import sys, fakeaccel
        assert "torch" not in sys.modules
        import torch
        for name in fakeaccel.__all__:
            getattr(fakeaccel, name)
        assert not hasattr(torch, "hpu") and torch.accelerator.current_accelerator(True) is None
        assert torch.Stream is torch._C.Stream

        def work():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(), torch.nn.GRU(3, 2))
            model(torch.randn(4, 3))[0].sum().backward()
            return [each.grad.tolist() for each in model.parameters()]

        before = work()
        fakeaccel.install()
        assert not {"torch._dynamo", "torch.testing._internal.common_utils"} & set(sys.modules)
        assert work() == before
        """
    )


def test_the_variable_installs_a_device_of_any_name():
    result = run_python(
        """
        import copy, io, fakeaccel, torch
        weight = torch.tensor([1.0, 2.0], device="acme:1", requires_grad=True)
        with torch.autocast("acme"), torch.acme.device(1):
            (weight[None] @ torch.ones(2, 1).acme()).backward()
        torch.save(copy.deepcopy(weight.grad), file := io.BytesIO())
        print(torch.load(io.BytesIO(file.getvalue())), torch.acme.device_count(), hasattr(torch, "hpu"))
        print(torch.distributed.get_default_backend_for_device("acme"), weight.untyped_storage().is_acme)
        """,
        env={"FAKEACCEL": "name=acme,device_count=2,backend=accl"},
    )
    assert result.stdout == "tensor([1., 1.], device='acme:1') 2 False\naccl True\n"


def test_a_second_install_is_harmless():
    before = os.environ["FAKEACCEL"]
    fakeaccel.install(name="hpu", device_count=8)
    assert os.environ["FAKEACCEL"] == before


@pytest.mark.parametrize("change", [{"name": "npu"}, {"device_count": 2}, {"backend": "other"}])
def test_a_conflicting_install_changes_nothing(change):
    with pytest.raises(fakeaccel.FakeAccelError, match=f"already installed with {next(iter(change))}="):
        fakeaccel.install(profile="mps", **change)
    assert torch.ones(1, dtype=torch.float64, device="hpu").item() == 1


@pytest.mark.parametrize(
    "given", [{"name": "HPU"}, {"name": "hpu2"}, {"device_count": 0}, {"device_count": True}, {"backend": ""}]
)
def test_a_malformed_argument_is_named(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} must be"):
        fakeaccel.install(**given)


@pytest.mark.parametrize(
    "text", ["yes", "count=2", "device_count=two", "gaudi=2", "name=a,name=b", "name=npu,"]
)
def test_a_malformed_variable_is_quoted(text):
    with pytest.raises(fakeaccel.FakeAccelError, match=f"FAKEACCEL='{text}' is malformed"):
        decode(text)


def test_settings_survive_the_variable():
    for settings in (Settings(), Settings(name="npu", device_count=3, profile="cuda", gaudi=True)):
        assert decode(settings.encode()) == settings
    assert decode("0") is decode("") is None


def test_another_backend_is_named():
    with pytest.raises(fakeaccel.FakeAccelError, match="already has the PrivateUse1 backend 'hpu'"):
        registration.register(Settings(name="npu"))


@pytest.mark.parametrize("given", [{"name": "cuda"}, {"name": "xla"}, {"name": "add"}, {"backend": "gloo"}])
def test_a_name_that_torch_uses_is_refused(monkeypatch, given):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "privateuseone")
    with pytest.raises(ValueError, match="torch already uses that name"):
        registration.register(Settings(**{"name": "npu"} | given))


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(
        fakeaccel.UnsupportedError, match=r"needs torch 2\.13 or newer, and this is torch 2\.9"
    ):
        fakeaccel.install()


def test_a_newer_torch_is_tried_and_what_it_lacks_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git")
    requirements.check_torch()
    monkeypatch.delattr(torch._C._acc, "create_empty_tensor")
    with pytest.raises(fakeaccel.UnsupportedError, match=r"lacks torch\._C\._acc\.create_empty_tensor"):
        fakeaccel.install()
