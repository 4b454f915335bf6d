"""What a transformers model does that a kept cache has to reckon with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from masking.backends.transformers.rotation import Rotations
from masking.errors import MaskingError


def language_model(model: Any) -> Any:
    """The transformers model itself, inside a wrapper such as PEFT's or `torch.compile`'s."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    core: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if core is None or not core.can_generate():
        raise MaskingError(
            f"This needs a local language model, not a {type(model).__name__}. "
            "Load one with transformers.AutoModelForCausalLM.from_pretrained(name)."
        )
    own_state = core.config.model_type == "recurrent_gemma"  # It keeps that in its modules.
    if own_state or core.config.is_encoder_decoder or not core._supports_default_dynamic_cache():
        raise MaskingError(
            f"{type(core).__name__} doesn't use transformers' decoder cache. "
            "Use model.generate(..., logits_processor=[mask.processor(choice)]) with it."
        )
    return core


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """In training mode, a model adds dropout, and under checkpointing it ignores the cache."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Traits:
    """All but `rotations` are read from a model's config and modules, without running it.

    Attributes:
        window: the most tokens in a context, with what a scaled rotation adds to them.
        rotary: whether it computes rotary positions, so that it can be fed any position.
        capacity: the size of its table of positions, if it has one, as GPT-2 does.
        long_after: under LongRoPE, the length past which all positions are rotated differently.
        drifts_after: under dynamic RoPE, the length past which every token changes the rotation.
        own_generate: whether its class overrides `generate`.
        reads_whole_input: whether a PEFT adapter acts on the input as a whole, by adding virtual
            tokens or by looking for its invocation. Such a model can't be fed piece by piece.
        rotations: how to move its keys to other positions, once its runner has found a way.
    """

    rotations: Rotations | None = None

    def __init__(self, model: Any) -> None:
        self.core = core = language_model(model)
        config = core.config.get_text_config()
        positions: int | None = getattr(config, "max_position_embeddings", None)
        rope = getattr(config, "rope_parameters", None) or {}
        # The parameters stand alone, or under each type of layer.
        kinds = {
            one["rope_type"]: one
            for one in (rope, *rope.values())
            if isinstance(one, dict) and "rope_type" in one
        }
        self.rotary = bool(kinds)
        self.long_after = kinds.get("longrope", {}).get("original_max_position_embeddings")
        self.drifts_after = positions if "dynamic" in kinds else None
        self.capacity = None if self.rotary else _position_table(core, positions)
        # These two are switched on by editing a config, whose length then stays the original one.
        scaled = [
            int(
                (one.get("original_max_position_embeddings") or positions)
                * (one.get("factor") or 1)
            )
            for name, one in kinds.items()
            if name in ("dynamic", "yarn") and positions
        ]
        self.window = self.capacity or max([positions or 0, *scaled]) or None
        self.own_generate = type(core).generate is not GenerationMixin.generate
        adapter = getattr(model, "active_peft_config", None)
        whole = ("is_prompt_learning", "alora_invocation_tokens", "xlora_depth")
        self.reads_whole_input = any(getattr(adapter, name, None) for name in whole)

    def rotation_changes(self, shorter: int, longer: int) -> bool:
        """Whether LongRoPE rotates the keys of contexts of these two lengths differently."""
        return self.long_after is not None and shorter <= self.long_after < longer

    def needs_fresh_cache(self, length: int) -> bool:
        """Whether a context of this length gives other logits if it is fed in other pieces."""
        return self.reads_whole_input or length > (self.drifts_after or length)


def _position_table(core: Any, window: int | None) -> int | None:
    words = core.get_input_embeddings()
    learned = (m.weight for m in core.modules() if isinstance(m, torch.nn.Embedding) and m != words)
    rows = {len(table) for table in (*learned, *core.buffers()) if table.dim() == 2}
    # OPT and BART keep two rows before the first position. MPT's table is its ALiBi bias.
    found = window is not None and not rows.isdisjoint({window, window + 2})
    return window if found else getattr(core.config, "max_seq_len", None)
