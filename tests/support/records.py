"""Small records and messages, for the direct tests of the pure parts."""

from ckptd_common.names import CheckpointId
from ckptd_service.core.messages import Summary, Upload
from ckptd_service.core.records import AttemptRecord

UPLOAD = Upload("0" * 32, 7)


def attempt_id(number):
    return f"{number:06d}-00000000"


def id_at(step, attempt=1, repeat=0):
    return str(CheckpointId(attempt_id(attempt), step, repeat))


def attempt(world_size=1, **settings):
    return AttemptRecord(id=attempt_id(1), parent=None, world_size=world_size, **settings)


def summary(step, rank=0, **fields):
    """Its list of pieces is called "", and is empty."""
    return Summary(id_at(step), rank, **{"nbytes": 10, "pieces": "", "tags": (), "metrics": {}, "saved_at": 0} | fields)
