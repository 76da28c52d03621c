"""A short crash campaign, and the proof that its checks can fail."""

import json
import os
import sys

import pytest

from campaign.ledger import Ledger
from support.processes import TESTS, need, output_of


@pytest.mark.slow
def test_a_short_campaign():
    need("minio")
    need("azurite-blob")
    if os.geteuid() != 0:
        pytest.skip("it mounts volumes, which needs root")
    command = [sys.executable, "-m", "campaign", "--seed", "1", "--faults", "30"]
    output = output_of(*command, env=os.environ | {"PYTHONPATH": str(TESTS)})
    assert output.count(" fault: ") >= 16
    assert output.count(" jobs that saved ") == 3
    assert "Every promise held through 30 faults" in output


@pytest.mark.parametrize(
    ("replicas", "lost", "oldest"), [(0, 0, 3), (1, 1, 2), (0, 1, 1), (1, 2, 1)], ids=["none", "copy", "node", "all"]
)
def test_the_ledger_refuses_what_is_too_old_or_altered(tmp_path, replicas, lost, oldest):
    ledger = Ledger(tmp_path / "journal", replicas)

    def note(event, launch=1, **fields):
        with open(tmp_path / "journal", "a") as file:
            print(json.dumps({"event": event, "launch": launch, "rank": 0} | fields), file=file)

    for step, stage in enumerate(["durable", "replicated", "buffered"], 1):
        note("saving", step=step, digest=f"of {step}")
        note(stage, step=step, began=1.0)
    if lost:
        ledger.lose_buffers(lost)
    ledger.note_launch()
    note("restored", 2, position=[1, oldest], digest=f"of {oldest}")
    note("restored", 3, position=[1, oldest - 1], digest=f"of {oldest - 1}")
    note("restored", 4, position=[1, oldest], digest="other")
    assert ledger.check(2) == (1, oldest)
    for launch, complaint in ((3, "was promised"), (4, "has changed")):
        with pytest.raises(AssertionError, match=complaint):
            ledger.check(launch)
