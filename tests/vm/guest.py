"""Runs inside the VM. The guest records observations, and test_vm.py asserts on them."""

import json
import subprocess
import sys

import guest_cards
from guest_tools import SHARED_DIRECTORY

boot = json.loads((SHARED_DIRECTORY / "boot.json").read_text())
if boot["number"] == 0:
    subprocess.run(
        [sys.executable, "-c", "import guest_service; guest_service.main()"], cwd=SHARED_DIRECTORY, check=True
    )
guest_cards.mount(boot["number"])
if not boot["last"]:
    guest_cards.record_until_killed()
