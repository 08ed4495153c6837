import json
import os
import subprocess

import pytest

from mlvcd.evidence.verifier import verify_path
from support import soak
from support.common import build_script_command

pytestmark = pytest.mark.soak


def test_a_week_of_faults_leaves_memory_descriptors_and_the_store_stable(socket_path):
    period = int(os.environ.get("MLVCD_TEST_SOAK_PERIOD", "60"))
    command = [*build_script_command("soak"), socket_path.parent, str(period)]
    output = subprocess.check_output(command, text=True, timeout=15_000 / period)
    print(output)
    days = [json.loads(line) for line in output.splitlines()]
    assert len(days) == 7
    assert days[-1]["faults"] > 140
    baseline = days[2]  # the store is full, and so is the event quota
    for day in days[2:]:
        assert day["frames"] > 0.98 * 2 * soak.DAY / period
        assert day["resident_mb"] < baseline["resident_mb"] + 5
        assert day["objects"] < baseline["objects"] * 1.02
        assert abs(day["descriptors"] - baseline["descriptors"]) <= 2
        assert day["threads"] == baseline["threads"]
        assert 0.9 * soak.QUOTA < day["stored_bytes"] <= soak.QUOTA
    assert verify_path(socket_path.with_name("store")).failures == []
