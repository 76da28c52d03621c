"""Reads what was recorded of `save_pretrained` at a save."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field

from .._adapting.serving import Serving
from .._exceptions import Corrupt
from .._state.pretrained.recording import OWN, RECIPE
from .._state.tree import values
from .._state.tree.saved import Cursor, Stored
from .._state.tree.values import Json
from .source import Source


@dataclass
class Archive:
    # By path. That of an empty folder ends in a slash.
    files: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # A model's has one, unless its save_pretrained failed. Then the notes say why.
    recipe: Json = None
    # By the number of the recipe's step.
    constants: dict[str, bytes] = field(default_factory=dict)


def _read(source: Source, stored: Stored | None) -> Archive | None:
    if stored is None:
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(source.saved.read_bytes(stored))) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
            notes, recipe = json.loads(archive.comment or "[]"), json.loads(members.pop(RECIPE, "null"))
    except (zipfile.BadZipFile, zlib.error, ValueError):
        raise Corrupt(f"{Serving.KEY} is not what ckptd.huggingface.serving_files made.") from None
    own = {name.removeprefix(OWN): members.pop(name) for name in list(members) if name.startswith(OWN)}
    return Archive(members, notes, recipe, own)


def _at(source: Source, cursor: Cursor) -> Archive | None:
    return _read(source, cursor.sample.stored) if cursor.exists else None


def of_module(source: Source, top: Cursor) -> Archive | None:
    """The one that was saved with the module. Only the first rank records one."""
    role = top.sample.roles.get("module", {})
    first = top.sample if "files" in role or not role else top.everyone[0]
    theirs = first.roles.get("module", {})
    if "files" not in theirs or theirs.get("config") != role.get("config"):
        return None
    with values.parsing(first.tree.name):
        stored = first.tree.stored(theirs["files"])
    return _read(source, stored)


def of_main_model(source: Source) -> Archive | None:
    """The one that an adapter or `serving_files` saved, which also serves weights that were not saved as a module."""
    return _at(source, source.root.child(Serving.KEY).child("model"))


def of_tokenizer(source: Source) -> Archive | None:
    """In checkpoints of ckptd 0.2, it also has the model's configs and code."""
    files = source.root.child(Serving.KEY)
    return _at(source, files.child("tokenizer")) or _at(source, files)
