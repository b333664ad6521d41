import numpy as np
import pytest

import nybble
from fixtures.command import report_of, run_command
from nybble import _native, doctor


def test_doctor_checks_and_times_the_device(device):
    report = report_of("doctor", "--device", device, "--threads", 1)
    assert report["device"]["kind"] == device
    assert report["faults"] == []
    assert len(report["checks"]) >= 20
    assert all(0 < check["error"] <= check["limit"] for check in report["checks"])
    assert all(cell["kernel"].startswith(f"{device}.linear") for cell in report["timings"])
    assert report["timings"][0]["microseconds"] > 0


def test_doctor_still_describes_the_machine_when_the_gpu_cannot_be_used():
    result = run_command("doctor", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert _native.version in result.stdout
    assert "fault: cannot use a GPU: CUDA_VISIBLE_DEVICES hides them all" in result.stdout


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_wrong_result_fails_its_check(monkeypatch, error):
    cells = [{"relative_error": 1e-4, "kernel": "a"}, {"relative_error": error, "kernel": "b"}]
    monkeypatch.setattr(doctor.Examination, "_run", lambda *_: cells)
    checks = doctor.Examination("cpu", 1, None, False, 1e10).check_kernels()
    assert [check["passed"] for check in checks] == [False] * 20


def test_a_target_needs_a_gpu_to_run_but_not_to_plan():
    layer = nybble.Linear(np.ones((1024, 1024), np.float32), target="a100")
    assert layer.explain(4096, "sm_80")["ops"][0]["kernel"] == "cuda.linear.mma"
    with pytest.raises(nybble.Error, match="'a100' needs a GPU"):
        layer(np.ones((1, 1024), np.float32))
