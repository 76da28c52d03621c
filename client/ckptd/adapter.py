"""What an adapter for a training framework needs beyond `ckptd` itself."""

from ._adapting.connector import Connector, Found, Listener
from ._adapting.folders import FellBack, Folders, LaidOut
from ._adapting.frameworks import as_name, check_hooks, needing, numbers_in
from ._adapting.overrides import beneath, own_code
from ._adapting.parts import PartReader
from ._adapting.places import NoSuchPlace, Writing
from ._adapting.serving import Serving
from ._checkpointer import checkpointer_of
from ._patching import replacing
from ._saving.arguments import SaveArguments
from ._saving.metadata import job_size
from ._saving.subprocess_saver import SubprocessSaver
from ._state.objects.modules import local_state_dict
from ._state.objects.optimizer import innermost
from ._state.objects.seeding import reseed_after
from ._state.objects.subclasses import has_subclass, plain_weight
from ._state.tree.sharded import Agreed, IfSaved, Stepped, Verbatim, flat_pieces

__all__ = [
    "Agreed",
    "Connector",
    "FellBack",
    "Folders",
    "Found",
    "IfSaved",
    "LaidOut",
    "Listener",
    "NoSuchPlace",
    "PartReader",
    "SaveArguments",
    "Serving",
    "Stepped",
    "SubprocessSaver",
    "Verbatim",
    "Writing",
    "as_name",
    "beneath",
    "check_hooks",
    "checkpointer_of",
    "flat_pieces",
    "has_subclass",
    "innermost",
    "job_size",
    "local_state_dict",
    "needing",
    "numbers_in",
    "own_code",
    "plain_weight",
    "replacing",
    "reseed_after",
]
