"""The engines that match a tool's arguments."""

from importlib.util import find_spec

from masking.constraint.engine import Engine, Surround
from masking.constraint.engines.guidance import GuidanceEngine
from masking.errors import MaskingError
from masking.formats.call_format import CallFormat, Notation
from masking.tokenizer.vocabulary import Vocabulary


def make_engine(
    name: str | None,
    vocabulary: Vocabulary,
    surround: Surround,
    *,
    key_order: str,
    extra_keys: bool,
    form: CallFormat | None = None,
) -> Engine:
    """The engine called `name`. It sets the vocabulary up when it first compiles a tool."""
    if key_order not in ("any", "schema"):
        raise MaskingError(f"{key_order!r} is no key_order. Use 'any' or 'schema'.")
    if name in ("llguidance", None):
        return GuidanceEngine(vocabulary, surround, key_order, extra_keys, name is None, form)
    if name != "outlines":
        raise MaskingError(
            f"{name!r} is no engine. Use 'llguidance', 'outlines', or None to mask only the names."
        )
    if form and (form.parameters or form.notation != Notation()):
        raise MaskingError(
            "engine='outlines' matches only JSON with a space after each comma and colon, and "
            f"this model writes a call like {form.sample!r:.120}. Use engine='llguidance'."
        )
    if find_spec("outlines_core") is None:
        raise MaskingError(
            "engine='outlines' needs outlines. Install it: pip install outlines-core"
        )
    from masking.constraint.engines.outlines import OutlinesEngine

    return OutlinesEngine(vocabulary, surround, key_order, extra_keys)
