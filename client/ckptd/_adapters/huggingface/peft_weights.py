"""A PEFT model is saved as its adapters alone, all of them."""

import json
from collections.abc import Callable
from typing import Any

import torch

from ckptd import CkptdError, StateMismatch


def _config(model: Any, name: str) -> str:
    config = model.peft_config[name].to_dict() | {"inference_mode": True}
    return json.dumps(config, default=lambda value: sorted(value) if isinstance(value, set) else str(value))


def _laid_out(model: Any, weights: dict[str, Any], active: str) -> dict[str, Any]:
    """The active one is under "model", where an export looks for it."""
    others = {name: {"weights": some, "config": _config(model, name)} for name, some in weights.items()}
    own = others.pop(active)
    return {"model": own["weights"], "adapter_config": own["config"], "adapter_name": active, "other_adapters": others}


def saved_state(model: Any) -> dict[str, Any]:
    import peft

    weights = {name: peft.get_peft_model_state_dict(model, adapter_name=name) for name in model.peft_config}
    return _laid_out(model, weights, model.active_adapters[0])


class Adapters:
    """For a sharded model: which of its tensors each adapter saves, and under what key. They are never gathered."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.names = {name: self._find_names(name) for name in model.peft_config}

    def _find_names(self, adapter: str) -> dict[str, str]:
        import peft

        config = self._model.peft_config[adapter]
        if not (config.is_prompt_learning or config.peft_type == "ADALORA"):
            # PEFT would gather the real ones.
            stand_ins = {name: torch.empty(0, device="meta") for name in self._model.state_dict()}
            names = {id(value): name for name, value in stand_ins.items()}
            saved = peft.get_peft_model_state_dict(self._model, dict(stand_ins), adapter)
            if all(id(value) in names for value in saved.values()):
                return {key: names[id(value)] for key, value in saved.items()}
        raise CkptdError(
            f"PEFT computes what it saves of a {type(config).__name__} from whole tensors, which no rank has under "
            "FSDP or ZeRO-3. Train it under DDP, or ZeRO 1 or 2."
        )

    def state(self, convert: Callable[[dict[str, Any]], Any], saved_active: str | None = None) -> dict[str, Any]:
        """With the live tensors, each adapter's passed through `convert`. For a restore, say which was active."""
        live = self._model.state_dict(keep_vars=True)
        weights = {a: convert({key: live[name] for key, name in names.items()}) for a, names in self.names.items()}
        active = saved_active if saved_active and saved_active in weights else self._model.active_adapters[0]
        return _laid_out(self._model, weights, active)


def load(model: Any, state: dict[str, Any]) -> None:
    """As the Trainer does, it adds an adapter that the model lacks, and leaves the active one active."""
    import peft

    others, name = state.get("other_adapters") or {}, state.get("adapter_name")
    weights = {name: adapter["weights"] for name, adapter in others.items()}
    # A lone adapter goes into the active one, whatever it was called.
    weights[name if name and others else model.active_adapters[0]] = state["model"]
    configs = {name: adapter["config"] for name, adapter in others.items()} | {name: state.get("adapter_config", "")}
    for name, saved in weights.items():
        if name not in model.peft_config:
            trains = {parameter: parameter.requires_grad for parameter in model.parameters()}
            model.add_adapter(name, peft.PeftConfig.from_peft_type(**json.loads(configs[name])))
            for parameter in model.parameters():
                parameter.requires_grad_(trains.get(parameter, False))
        unexpected = peft.set_peft_model_state_dict(model, saved, name).unexpected_keys
        # PEFT loads a learnt prompt by a way of its own.
        if unexpected and not model.peft_config[name].is_prompt_learning:
            raise StateMismatch(f"the checkpoint has {unexpected[0]}, which this model's adapter {name!r} lacks.")
