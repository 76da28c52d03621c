"""A PEFT model is saved as its adapters alone, all of them."""

import json
import sys
from typing import Any

from ckptd import StateMismatch


def is_peft(model: Any) -> bool:
    # peft is optional, and a model of its kind can exist only once it has been imported.
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def _adapter(model: Any, name: str) -> dict[str, Any]:
    import peft

    config = model.peft_config[name].to_dict() | {"inference_mode": True}
    return {
        "weights": peft.get_peft_model_state_dict(model, adapter_name=name),
        "config": json.dumps(config, default=lambda value: sorted(value) if isinstance(value, set) else str(value)),
    }


def saved_state(model: Any) -> dict[str, Any]:
    """The active one is under "model", where an export looks for it."""
    active = model.active_adapters[0]
    others = {name: _adapter(model, name) for name in model.peft_config}
    own = others.pop(active)
    return {"model": own["weights"], "adapter_config": own["config"], "adapter_name": active, "other_adapters": others}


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
