"""Which error an exit hook learns that the script has ended with."""

import subprocess
import sys

import pytest

from support.processes import ROOT

# The package without its `__init__`, which would import torch.
SCRIPT = f"""
import sys, types
sys.modules["ckptd"] = package = types.ModuleType("ckptd")
package.__path__ = [{str(ROOT / "client" / "ckptd")!r}]
sys.modules["ckptd._exceptions"] = types.SimpleNamespace(CkptdError=OSError)
from ckptd import _exit

def close(error):
    print(repr(_exit.cause()))
    _exit.forget(close)

def main(result=None):
    _exit.remember(close)
    return result
"""


@pytest.mark.parametrize(
    ("code", "cause", "status"),
    [
        ("main()", "None", 0),
        ("sys.exit(main('diverged'))", "SystemExit('diverged')", 1),
        ("main(); raise SystemExit(3)", "SystemExit(3)", 3),
        ("main(); {}['lr']", "KeyError('lr')", 1),
        ("main()\ntry: sys.exit(2)\nexcept SystemExit as error: error.code += 1", "None", 0),
    ],
)
def test_only_what_really_ends_the_script_is_its_cause(code, cause, status):
    done = subprocess.run([sys.executable, "-c", SCRIPT + code], capture_output=True, text=True, check=False)
    assert (done.stdout.strip(), done.returncode) == (cause, status)
