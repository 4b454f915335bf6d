"""The text that starts a turn off in a mode."""

from functools import cache
from importlib.resources import files

from jinja2 import Template

from masking.choice import Mode
from masking.formats.layout import CALL_OPEN, Layout


@cache
def render_prefill(mode: Mode, think: bool, layout: Layout, up_to_name: str) -> str:
    source = files("masking.templates").joinpath("prefill.jinja").read_text(encoding="utf-8")
    template: Template = Template(source)
    return template.render(
        mode=mode, think=think, layout=layout, opener=CALL_OPEN, up_to_name=up_to_name
    )
