import json

import pytest

from tests.hardware import comparison, recording


@pytest.mark.parametrize(
    ("gpu", "fake", "kinds"),
    [
        ("raises: RuntimeError: its words", "raises: DeviceMismatchError: ours", []),
        ("waits: unseen by the debug mode", "waits", []),
        ("runs", "untried", []),
        ("runs", "raises: UnsupportedError: no", ["false alarm"]),
        ("returns", "sometimes waits", ["false alarm"]),
        ("races", "safe", ["miss"]),
        ("float16", "float32", ["difference"]),
        ("loses the device: runs", "raises: IndexError: 7", ["difference"]),
    ],
)
def test_outcomes_are_compared_by_their_verdicts(gpu, fake, kinds):
    assert [each.kind for each in comparison.disagreements("errors", "p", {"q": gpu}, {"q": fake})] == kinds


def test_a_gap_covers_one_kind_and_takes_brackets_as_they_are():
    gap = comparison.Gap("syncs/*/x[mask]", "miss", "A reason.")
    assert gap.covers(comparison.Disagreement("syncs/indexing/x[mask]", "waits", "returns"))
    assert not gap.covers(comparison.Disagreement("syncs/indexing/x[mask]", "returns", "waits"))
    assert not gap.covers(comparison.Disagreement("syncs/indexing/xm", "waits", "returns"))


def test_a_recording_gives_back_the_questions_that_were_tried(tmp_path):
    answers = {"first": {'x["a"]': "waits", "b": "returns", "c": "waits"}, "second": {"d": "runs"}}
    recording.write(tmp_path, "syncs", answers | {"third": {"e": "untried"}})
    assert recording.read(tmp_path, "syncs") == answers


def test_a_recording_in_another_format_is_refused(tmp_path):
    (tmp_path / "about.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="is in format 2"):
        recording.read_about(tmp_path)
