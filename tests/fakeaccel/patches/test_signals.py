import os
import signal
import threading
import time

import pytest
import torch

from tests.support import run_python


class Alarm(Exception):
    pass


def ring(signum, frame):
    raise Alarm


def training(device):
    model, batch = torch.nn.Linear(4, 4, device=device), torch.ones(2, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(batch)[0].sum().backward()
        optimizer.step()


def sleeping(device):
    time.sleep(100)


def spinning(device):
    while device:
        continue


def stuck_in_a_hook(device):
    weight = torch.ones((), device=device, requires_grad=True)
    weight.register_hook(lambda _: threading.Event().wait(100))
    (weight * 2).backward()


@pytest.mark.parametrize("work", [training, sleeping, spinning, stuck_in_a_hook])
def test_a_handlers_exception_ends_any_work(device, work):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread takes signals")
    torch.optim.SGD([torch.ones(1, device=device)]).step()
    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        assert signal.getsignal(signal.SIGUSR1) is ring
        for delay in range(20, 28):
            with pytest.raises(Alarm):
                threading.Timer(delay / 1000, os.kill, (os.getpid(), signal.SIGUSR1)).start()
                work(device)
    finally:
        assert signal.signal(signal.SIGUSR1, previous) is ring
        torch.set_grad_enabled(True)


def test_a_timeout_fails_its_test_and_no_more(tmp_path):
    (tmp_path / "test_slow.py").write_text(
        "import pytest, torch\n"
        "@pytest.mark.timeout(0.3, func_only=True)\n"
        "@pytest.mark.parametrize('turn', range(3))\n"
        "def test_forever(turn):\n"
        "    x = torch.ones(2, device='hpu', requires_grad=True)\n"
        "    while True:\n"
        "        x[0].exp().backward()\n"
        "def test_after():\n"
        "    assert torch.ones(2, device='hpu').sum().item() == 2\n"
    )
    result = run_python(f"import pytest; pytest.main(['-q', '--fakeaccel', {str(tmp_path)!r}])")
    assert "3 failed, 1 passed" in result.stdout
    assert "Timeout" in result.stdout
