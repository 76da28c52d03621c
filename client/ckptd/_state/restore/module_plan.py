"""Plans a module's restore. What loads in the stock way is filled in place, and the rest does its own loading."""

import collections
import contextlib
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch

from ..._exceptions import CkptdError, StateMismatch
from ..._log import log
from ..objects import members, subclasses
from ..objects.fsdp1 import Flattened
from ..objects.modules import ModuleNames
from ..tree import containers, layout
from ..tree.flat import identity, is_dense
from ..tree.paths import Path, show
from ..tree.saved import Cursor, Read, Stored
from ..tree.sharded import Sharded, as_sharded
from .build import ABSENT, Builder, mismatch, tensor_mismatch
from .in_place import InPlace, check_has_memory, is_fillable
from .own_loading import OwnLoading


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def _tie(value: Any) -> Hashable:
    """Equal for two names of one tensor."""
    plain = subclasses.plain_weight(value)
    return identity(plain) if is_fillable(plain) else id(value)


class ModulePlan:
    """A module *converts* if code of its own is to get other keys or shapes than it has now.

    Only that code can tell whether they fit. So it is given new tensors, and loads before anything else is changed.
    """

    def __init__(self, builder: Builder, in_place: InPlace, module: torch.nn.Module, cursor: Cursor) -> None:
        self.names = ModuleNames(module, cursor.path)
        if not cursor.sample.is_container or containers.is_sequence(cursor.sample.kind):
            raise mismatch(cursor, "a module")
        self.module = module
        self._builder = builder
        self._cursor = cursor
        self._live = self.names.local.state_dict()
        self._own = OwnLoading(self.names)
        # What `load_state_dict` will be given, and the current values of the tensors among them that are skipped.
        self._given: Any = collections.OrderedDict()
        self._kept: dict[str, torch.Tensor] = {}
        self._sources: dict[str, Cursor] = {}
        self._absent: dict[str, Path] = {}
        # The `identity` of each skipped tensor.
        self.skipped: set[Hashable] = set()
        self._match()
        self.taken = [child.path[-1] for child in self._sources.values()]
        taken = set(self.taken)
        extra = [key for key in cursor.child_keys() if key not in taken]
        extra = [key for key in extra if not builder.skip.cover((*cursor.path, key), dotted=True)]
        # Saved keys that the module lacks: those that its own code may know, and the others.
        self.offered = [key for key in extra if self._own.covers(self._canonical(key))]
        self.unknown = [key for key in extra if not self._own.covers(self._canonical(key))]
        twins = self._twins()
        self.missing = [path for key, path in self._absent.items() if key not in twins and not self._is_own(key)]
        self.converts = bool(self.offered) or any(key not in twins and self._is_own(key) for key in self._absent)
        own = {key for key in self._sources if self._is_own(key)}
        self.converts |= any(map(self._is_resized, own))
        # A module that converts needs its values before the others.
        self.reads: list[Read] = []
        with builder.reading_apart(self.reads) if self.converts else contextlib.nullcontext():
            self._plan_values(in_place, own)
        self._given.update({key: self._given[twin] for key, twin in twins.items()})
        vars(self._given)["_metadata"] = self._metadata() if self._own else getattr(self._live, "_metadata", None)

    def _match(self) -> None:
        self._has_wrapper_names = False
        for key, value in self._live.items():
            child = self._cursor.child(self.names.member(key).name)
            if self._builder.skip.cover(child.path, dotted=True):
                self._keep(key, value)
                continue
            if not child.exists and self._cursor.child(key).exists:
                # Someone saved the wrapper's own state_dict(), prefixes and all.
                child, self._has_wrapper_names = self._cursor.child(key), True
            if not child.exists and (compiled := f"_orig_mod.{self.names.member(key).name}") not in self._live:
                # The same, from a compiled module, and this one is not compiled.
                child = found if (found := self._cursor.child(compiled)).exists else child
            if child.exists:
                self._sources[key] = child
            else:
                self._absent[key] = child.path

    def _keep(self, key: str, value: Any) -> None:
        self._given[key] = value
        if isinstance(value, Flattened):
            self.skipped.add(value.original.key)
        elif is_dense(value) or layout.is_dtensor(value):
            self.skipped.add(identity(value))
            if self._is_own(key) and is_fillable(value):
                self._given[key], self._kept[key] = value.clone(), value.clone()

    def _canonical(self, saved_key: Any) -> Any:
        return self.names.member(saved_key).name if self._has_wrapper_names else saved_key

    def _is_own(self, key: str) -> bool:
        return bool(self._own) and self._own.covers(self.names.member(key).name)

    def _twins(self) -> dict[str, str]:
        """For each absent key, another name of its tensor. Files such as safetensors keep only one."""
        if not self._absent:
            return {}
        tied = {key: _tie(value) for key, value in self._live.items() if _is_tensor(value) or type(value) is Flattened}
        present = {tied[key]: key for key in self._sources if key in tied}
        ties = {key: tied[key] for key in self._absent if key in tied}
        return {key: present[tie] for key, tie in ties.items() if tie in present}

    def _is_resized(self, key: str) -> bool:
        value = self._live[key]
        if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
            return False
        return not _is_tensor(value) or self._sources[key].sample.shape not in (None, tuple(value.shape))

    def _plan_values(self, in_place: InPlace, own: set[str]) -> None:
        """`own` has the keys whose values pass through the module's own code."""
        builder, live = self._builder, self._live
        may_fill = not (self.converts or self._own.runs_midway)
        tied_to_own = {_tie(live[key]) for key in own if _is_tensor(live[key])}
        for key, child in self._sources.items():
            value, plain = live[key], subclasses.plain_weight(live[key])
            if type(value) is not Sharded and (sharded := as_sharded(value)):
                builder.read_pieces(child, sharded)
                self._given[key] = value
                continue
            if is_tensor := _is_tensor(value):
                check_has_memory(value, child)
            is_checked = is_tensor and key not in own and child.sample.kind != "pickle"
            if is_checked and is_fillable(plain) and not child.sample.is_made_of_parts:
                stored = self._check(in_place, key, plain, child)
                if stored and may_fill and not (tied_to_own and _tie(value) in tied_to_own):
                    filled = in_place.fill(plain, child, stored)
                    self._given[key] = value if filled is plain else filled
                    continue
            elif is_checked and child.sample.shape != tuple(value.shape):
                raise tensor_mismatch(child, value)
            self._given[key] = builder.value(child, value)

    def _check(self, in_place: InPlace, key: str, live: torch.Tensor, cursor: Cursor) -> Stored | None:
        """`None` for a buffer that can't be filled, and yet is loaded by PyTorch.

        A forward pass may bind a buffer anew, so the same script may start it with another dtype, or tied to another.
        """
        try:
            return in_place.check(live, cursor)
        except StateMismatch:
            buffers = {self.names.member(name).name for name, _ in members.named_tensors(self.module, "_buffers")}
            if self.names.member(key).name not in buffers or cursor.sample.shape != tuple(live.shape):
                raise
            self._builder.source_for(cursor, live)
        log.warning(
            "%s was saved as %s, and the module starts it with another dtype, or as one tensor with another buffer. "
            "It is copied as load_state_dict does, which may change its values.",
            show(cursor.path),
            cursor.sample,
        )
        return None

    def _metadata(self) -> Any:
        """The saved versions of the module's parts, under their live names."""
        saved = self._builder.versions(self._cursor)
        live, skip = getattr(self._live, "_metadata", {}), self._builder.skip
        if saved is None:
            # DCP saves none, and its load goes by the live ones. Only its tensors span ranks without a module.
            stored = [child.sample.stored for child in self._sources.values() if child.sample.stored]
            spans_ranks = stored and all(tensor.label is not None for tensor in stored)
            return live if spans_ranks or self._cursor.sample.is_dcps else None
        metadata = collections.OrderedDict(saved if not self.names.wrappers else {})
        for key, entry in live.items():
            name = self.names.member(key).name
            if name and skip.cover((*self._cursor.path, name), dotted=True):
                metadata[key] = entry
            elif (saved_key := key if self._has_wrapper_names else name) in saved:
                metadata[key] = saved[saved_key]
        return metadata

    def take_offered(self, elsewhere: Collection[str]) -> None:
        """Add the saved values that the module lacks a key for, except those that another pipeline stage has."""
        # A value that has only been renamed lies across the ranks as the one that it stands for.
        layouts = {tuple(v.shape): v for key in self._absent if layout.is_dtensor(v := self._live[key])}
        with self._builder.reading_apart(self.reads):
            for key in self.offered:
                if show((child := self._cursor.child(key)).path) not in elsewhere:
                    name = key if self._has_wrapper_names or not isinstance(key, str) else self.names.key_of(key)
                    self._given[name] = self._builder.value(child, layouts.get(child.sample.shape or (), ABSENT))

    def load(self) -> None:
        try:
            self.names.local.load_state_dict(self._given)
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            is_torchs = frame.f_globals.get("__name__", "").startswith("torch.")
            if isinstance(error, CkptdError | torch.OutOfMemoryError) or not (self.converts or is_torchs):
                raise
            where = show(self._cursor.path)
            raise StateMismatch(
                f"{where} does not fit the checkpoint. Its load_state_dict() raised {type(error).__name__}: "
                f"{' '.join(str(error).split()):.1000} Make them agree, or pass skip=['{where}/NAME'] to keep a value."
            ) from error
        if self._kept:
            # Whatever the module's code has made of them.
            now = self.names.local.state_dict()
            for key, value in self._kept.items():
                now[key].copy_(value)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Put the parameters and buffers back if the block raises."""
        holders: list[Any] = [held for m in members.modules(self.module) for held in (m._parameters, m._buffers)]
        contents = [(held, dict(held.items())) for held in holders]
        tensors = {id(t): t for _, before in contents for t in before.values() if _is_tensor(t)}
        steps = [_backup(tensor) for tensor in tensors.values()]
        try:
            yield
        except BaseException:
            for held, before in contents:
                for name, tensor in before.items():
                    held[name] = tensor
            for step in steps:
                step()
            raise


def _backup(tensor: Any) -> Callable[[], object]:
    """Copy a tensor, and return what puts the copy back."""
    inner = layout.local_of(subclasses.plain_weight(tensor))
    if subclasses.is_subclass(inner):
        parts = [_backup(part) for part in subclasses.take_apart(inner)[0].values()]
        return lambda: [part() for part in parts]
    if not is_dense(inner):
        return lambda: None
    # On the host, as the device already has the module twice.
    copy = inner.detach().to("cpu", copy=True)

    def put_back() -> None:
        if (inner.shape, inner.dtype) == (copy.shape, copy.dtype):
            inner.data.copy_(copy)
        else:
            inner.data = copy.to(inner.device)

    return put_back
