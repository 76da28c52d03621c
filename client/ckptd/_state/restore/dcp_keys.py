"""What DCP loses of a state, and how a restore gets that back.

DCP turns every key into a string, forgets what kind of dict each was, and saves nothing for an empty one.
`dcp.load` takes all three from the live state.
"""

import ast
import collections
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from ..._exceptions import StateMismatch
from ..objects.rng import stateful
from ..tree import containers
from ..tree.containers import DcpDict
from ..tree.paths import Path, Prefixes, show


def _literal(key: Hashable) -> Any:
    """The number, tuple, bool or `None` that a key spells, or else the key."""
    if not (isinstance(key, str) and re.fullmatch(r"-?[0-9][-+.e0-9]*|\(.{,200}\)|None|True|False", key)):
        return key
    try:
        value = ast.literal_eval(key)
        hash(value)
    except (ValueError, TypeError, SyntaxError):
        return key
    return value if str(value) == key else key


def from_dcp(flat: dict[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
    """The state to save for DCP's flat one. `paths` has the key path of each of its names.

    The keys of PyTorch's own optimizers and schedulers are known, so those are right even without a live state.
    """
    # It is slow to import, and whoever has such a state has imported it.
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    nested = unflatten_state_dict(flat, {name: paths.get(name, (name,)) for name in flat})
    state: dict[Any, Any] = _marked(nested, set(map(id, flat.values())))
    return state


def _marked(value: Any, saved: set[int]) -> Any:
    """`saved` has the ids of the values that DCP has kept whole."""
    if id(value) in saved:
        return value
    if type(value) is list:
        return [_marked(item, saved) for item in value]
    if type(value) is not dict:
        return value
    made = DcpDict({key: _marked(item, saved) for key, item in value.items()})
    groups = made["param_groups"] if type(made.get("param_groups")) is list else []
    members = [group["params"] for group in groups if isinstance(group, dict) and "params" in group]
    if members and isinstance(states := made.get("state", {}), dict):
        numbers = {str(key): key for some in members if type(some) is list for key in some if type(key) is int}
        made["state"] = DcpDict({numbers.get(key, key): entry for key, entry in states.items()})
    if made.keys() >= {"milestones", "gamma", "last_epoch"} and isinstance(made["milestones"], dict):
        made["milestones"] = collections.Counter({_literal(key): n for key, n in made["milestones"].items()})
    return made


def in_doubt(value: Any, path: Path = ()) -> Iterator[Path]:
    """The places in the result of `from_dcp` whose keys may not have been strings."""
    if type(value) is DcpDict and any(_literal(key) is not key for key in value):
        yield path
    elif type(value) in (DcpDict, list):
        for key, item in containers.items(value).items():
            yield from in_doubt(item, (*path, key))


def as_live(path: Path, saved: list[Hashable], live: Mapping[Any, Any], skip: Prefixes) -> list[Hashable]:
    """The saved keys of a dict, each as the live dict has it or its siblings."""
    spelt = {str(key): key for key in live}
    kinds = set(map(type, live))
    keys = []
    for key in saved:
        if key in spelt or (value := _literal(key)) is key or kinds == {str} or skip.cover((*path, key)):
            keys.append(spelt.get(key, key) if isinstance(key, str) else key)
        elif kinds == {type(value)}:
            keys.append(value)
        else:
            raise StateMismatch(
                f"{show(path)} was saved by DCP, which turns every key into a string, and the state does not show "
                f"whether {key!r} was one. Give it an entry with such a key first, or pass skip=[{show(path)!r}]."
            )
    return keys


def is_left_out(live: Any) -> bool:
    """Whether DCP saves nothing at all for this value."""
    if not isinstance(live, Mapping) and (access := stateful(live)):
        live = access.state_dict()
    return _is_empty(live)


def _is_empty(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_is_empty, value))
    return isinstance(value, Mapping) and all(map(_is_empty, value.values()))


def in_form_of(live: Mapping[Any, Any], contents: dict[Hashable, Any]) -> Any:
    """A dict of the live one's kind, with the empty dicts that it has."""
    contents |= {key: value for key, value in live.items() if key not in contents and _is_empty(value)}
    if isinstance(live, collections.defaultdict):
        return collections.defaultdict(live.default_factory, contents)
    made = containers.build(containers.MAPPINGS.get(type(live), "dict"), contents, {})
    if type(live) is collections.OrderedDict and hasattr(live, "_metadata"):
        made._metadata = live._metadata
    return made
