import os
import subprocess
import sys
from pathlib import Path

from tests.hardware import recording
from tests.support import run_python

ROOT = Path(__file__).parents[2]


def hardware(*arguments):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([ROOT / "ci/hardware", *arguments], env=environment, capture_output=True, text=True)


def test_a_disagreement_is_printed_and_fails_the_run(tmp_path):
    recording.write_about(tmp_path, {"format": 1, "gpu": "An imaginary GPU", "torch": "0"})
    recording.write(tmp_path, "syncs", {"calls": {"scalar.item()": "returns", "x.tolist()": "waits"}})
    result = hardware("syncs", "--compare", tmp_path)
    assert result.returncode == 1, result.stderr
    assert "false alarm: syncs/calls/scalar.item()\n    gpu:  returns\n    fake: waits\n" in result.stdout
    assert result.stdout.splitlines()[-1].split() == ["syncs", "2", "1", "0", "0", "1"]


def test_recording_needs_a_gpu(tmp_path):
    result = hardware("--record", tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "--record needs a CUDA device" in result.stderr


def test_a_crash_or_a_lost_device_costs_one_question():
    result = run_python(
        f"""
        import os, sys
        sys.path.insert(0, {str(ROOT)!r})
        from tests.hardware import pool, probes

        class Fragile:
            usable = True

            def is_usable(self):
                return self.usable

        def questions(subject, name, target):
            yield "before", lambda: 1
            yield "crash", lambda: os._exit(1)
            yield "assertion", lambda: setattr(target, "usable", False)
            yield "after", lambda: target.usable

        probes.questions = questions
        print(*next(pool.run([("errors", "probe")], Fragile, 1))[1].values(), sep=", ")
        """
    )
    assert result.stdout == "1, crashes, loses the device: runs, True\n"
