"""What an adapter for a training framework needs beyond `ckptd` itself. ckptd's own adapters use nothing else."""

from ._adapting.callers import Callers
from ._adapting.connector import Connector, Found
from ._adapting.files import Files, load_noted
from ._adapting.folders import FellBack, Folders, LaidOut
from ._adapting.frameworks import as_name, check_hooks, local_state_dict, needing, numbers_in, replacing, step_in
from ._adapting.overrides import beneath, is_known_code, own_code
from ._adapting.parts import PartReader
from ._adapting.places import NoSuchPlace, Places, Writing
from ._adapting.projects import ProjectFolders
from ._adapting.serving import Serving
from ._adapting.sharing import equal_tensors, share_out
from ._adapting.tagged import TaggedFolders
from ._saving.arguments import SaveArguments
from ._saving.metadata import job_size
from ._saving.subprocess_saver import SubprocessSaver
from ._state.dcp_keys import from_dcp
from ._state.ddp import kept_equal
from ._state.optimizer import innermost
from ._state.ownership import is_loader
from ._state.sharded import Agreed, IfSaved, Stepped, Verbatim, flat_pieces
from ._state.subclasses import has_subclass, plain_weight

__all__ = [
    "Agreed",
    "Callers",
    "Connector",
    "FellBack",
    "Files",
    "Folders",
    "Found",
    "IfSaved",
    "LaidOut",
    "NoSuchPlace",
    "PartReader",
    "Places",
    "ProjectFolders",
    "SaveArguments",
    "Serving",
    "Stepped",
    "SubprocessSaver",
    "TaggedFolders",
    "Verbatim",
    "Writing",
    "as_name",
    "beneath",
    "check_hooks",
    "equal_tensors",
    "flat_pieces",
    "from_dcp",
    "has_subclass",
    "innermost",
    "is_known_code",
    "is_loader",
    "job_size",
    "kept_equal",
    "load_noted",
    "local_state_dict",
    "needing",
    "numbers_in",
    "own_code",
    "plain_weight",
    "replacing",
    "share_out",
    "step_in",
]
