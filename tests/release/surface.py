"""The public names and flags as data. `surface.json` is what this gave on release 1096a04."""

import argparse
import dataclasses
import inspect
from unittest import mock

import masking
import masking.agent
from masking.cli import main


def surface():
    """By dotted name: a callable's parameters, a flag's settings, or None for an attribute."""
    found = {}
    for module in masking, masking.agent:
        for name in module.__all__:
            found |= _members(f"{module.__name__}.{name}", getattr(module, name))
    return found | dict(_flags("masking", _parser()))


def _members(name, value):
    found = {name: None if value is masking.MaskingError else _parameters(value)}
    if dataclasses.is_dataclass(value):
        found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    if inspect.isclass(value) and value is not masking.MaskingError:
        for attribute, member in inspect.getmembers(value):
            found[f"{name}.{attribute}"] = _parameters(member) if callable(member) else None
    return {key: value for key, value in found.items() if "._" not in key}


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in, such as `__init_subclass__`.
        return None
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in parameters
        if not p.name.startswith("_")
    ]


def _parser():
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    ) as parse:
        try:
            main([])
        except SystemExit:
            return parse.call_args.args[0]


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
            continue
        settings = {
            "action": type(action).__name__.strip("_"),
            "nargs": action.nargs,
            "default": action.default,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for flag in action.option_strings or [action.dest]:
            yield f"{command} {flag}", settings
