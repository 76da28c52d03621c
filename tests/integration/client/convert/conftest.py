import itertools

import pytest

from ckptd._convert.export import Part
from ckptd._convert.export import export as export_function


@pytest.fixture(scope="module")
def hf():
    """It imports transformers, which only these tests should wait for."""
    from support import pretrained

    return pretrained


@pytest.fixture
def export(connect, tmp_path):
    """Saves a state and exports it. Returns the folder, and leaves the notes in `export.notes`.

    It calls the command's function, which spares each export a process.
    """
    ckpt, steps = connect(), itertools.count(1)

    def save_and_export(state, out=None, format="safetensors", key=None, rank=None, **options):
        saved = ckpt.save(step := next(steps), state).wait()
        out = tmp_path / (out or f"export-{step}")
        usual = {"shard_size": 5 << 30, "overwrite": False}
        done = export_function(
            ckpt, saved.id, Part(out, format, key, rank), on_progress=lambda *_: None, **usual | options
        )
        save_and_export.notes = " ".join(done.notes)
        return out

    return save_and_export
