"""The text that starts a turn off in a mode."""

from functools import cache
from importlib.resources import files

from jinja2 import Template

from masking.choice import Mode
from masking.formats.call_format import TurnStart


@cache
def render_prefill(mode: Mode, think: bool, start: TurnStart, opener: str, up_to_name: str) -> str:
    source = files("masking.templates").joinpath("prefill.jinja").read_text(encoding="utf-8")
    template: Template = Template(source)
    return template.render(
        mode=mode, think=think, start=start, opener=opener, up_to_name=up_to_name
    )
