"""The text that starts a turn off in a mode."""

from functools import cache
from importlib.resources import files

from jinja2 import Template

from masking.chat.layout import CALL_OPEN, Layout
from masking.choice import Mode


@cache
def render_prefill(mode: Mode, think: bool, layout: Layout, up_to_name: str) -> str:
    source = files("masking.templates").joinpath("prefill.jinja").read_text(encoding="utf-8")
    template: Template = Template(source)
    return template.render(
        mode=mode, think=think, layout=layout, opener=CALL_OPEN, up_to_name=up_to_name
    )
