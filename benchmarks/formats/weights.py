"""Ask a real model for a few calls, under its own template or another, and count the right ones."""

import argparse
from typing import Any, Literal

from transformers import AutoModelForCausalLM

from masking import Choice, Local, ToolMask


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"]) -> None:
    """Get the current weather in a city."""


def find_store(zip_code: str, open_now: bool) -> None:
    """Find a store near a ZIP code."""


def set_timer(minutes: int) -> None:
    """Start a timer."""


def tag_photo(photo_id: int, tags: list[str]) -> None:
    """Add tags to a photo."""


def list_files() -> None:
    """List the files in the current folder."""


TOOLS = [get_weather, find_store, set_timer, tag_photo, list_files]
REQUESTS: list[tuple[str, str, dict[str, Any]]] = [
    ("How warm is Oslo, in celsius?", "get_weather", {"city": "Oslo", "unit": "celsius"}),
    ("Weather in Lima, in fahrenheit.", "get_weather", {"city": "Lima", "unit": "fahrenheit"}),
    ("Find a store open now in 02139.", "find_store", {"zip_code": "02139", "open_now": True}),
    ("Any store near 94103 open now?", "find_store", {"zip_code": "94103", "open_now": True}),
    ("Set a timer for 25 minutes.", "set_timer", {"minutes": 25}),
    ("Tag photo 7 with sea and dog.", "tag_photo", {"photo_id": 7, "tags": ["sea", "dog"]}),
    ("Add the tag work to photo 310.", "tag_photo", {"photo_id": 310, "tags": ["work"]}),
    ("Which files are in this folder?", "list_files", {}),
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.formats.weights", description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--template", help="in place of the model's own")
    options = parser.parse_args(arguments)
    mask = ToolMask.from_pretrained(options.model, TOOLS, template=options.template)
    model = Local(AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"))
    print(mask.format)
    valid = right = 0
    for request, name, expected in REQUESTS:
        messages, choice = [{"role": "user", "content": request}], Choice.required(max_calls=1)
        turn = mask.generate(model, messages, choice, do_sample=False, max_new_tokens=80)
        calls = [(call.name, call.arguments) for call in turn.calls]
        valid += bool(calls)
        right += calls == [(name, expected)]
        print(f"{request}  {calls or turn.rejected}")
    print(f"Of {len(REQUESTS)} calls, {valid} are valid and {right} are right.")


if __name__ == "__main__":
    main()
