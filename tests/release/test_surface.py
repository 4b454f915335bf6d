"""A program that was written against a release keeps working."""

import json
from importlib.metadata import metadata
from pathlib import Path

from tests.release.surface import surface

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())


def test_every_released_name_and_flag_is_there():
    assert RELEASED.keys() - surface().keys() == set()


def test_released_calls_bind_as_they_did():
    now = surface()
    for name, released in RELEASED.items():
        if isinstance(released, list):
            assert [p for p in released if p not in now[name]] == [], name
            positional = [p for p in released if "POSITIONAL" in p[1]]
            assert now[name][: len(positional)] == positional, name
            added = [p for p in now[name] if p not in released and "VAR" not in p[1]]
            assert [p for p in added if p[2] == "required"] == [], name


def test_released_command_lines_parse_as_they_did():
    now = surface()
    commands = {name.rpartition(" ")[0] for name in RELEASED if " " in name}
    for flag, settings in now.items():
        if released := RELEASED.get(flag) if " " in flag else None:
            assert set(released["choices"] or ()) <= set(settings["choices"] or ()), flag
            assert {**settings, "choices": None} == {**released, "choices": None}, flag
        elif flag.rpartition(" ")[0] in commands:
            assert not settings["required"], flag


def test_the_extras_keep_their_names():
    extras = set(metadata("tool-masking").get_all("Provides-Extra"))
    assert extras >= {"outlines", "server", "bench", "test", "lint"}
