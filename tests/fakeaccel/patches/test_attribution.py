import warnings

import pytest
import torch

WARNS = {
    "factory": lambda device: torch.arange(2, out=torch.zeros(7, device=device)),
    "method": lambda device: torch.ones(1, dtype=torch.complex64, device=device).new_tensor(torch.ones(1)),
    "kernel": lambda device: torch.add(torch.ones(2, device=device), 1, out=torch.zeros(7, device=device)),
}


@pytest.mark.parametrize("device", ["cpu", "hpu"])
@pytest.mark.parametrize("kind", WARNS)
def test_a_warning_names_the_callers_line(device, kind):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        WARNS[kind](device)
    assert [(each.filename, each.lineno) for each in caught] == [
        (__file__, WARNS[kind].__code__.co_firstlineno)
    ]


def test_each_line_warns_once_and_a_filter_may_name_its_module():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            torch.arange(2, out=torch.zeros(7))
            torch.arange(2, out=torch.zeros(7))
        warnings.filterwarnings("ignore", module=__name__)
        torch.arange(2, out=torch.zeros(7))
    assert len({each.lineno for each in caught}) == len(caught) == 2
