"""The public names and their signatures, as interface.txt lists them."""

import dataclasses
import inspect
import re

import typer.main

import confbound as cb
from confbound.cli._app import app


def public_names():
    for name in cb.__all__:
        value = getattr(cb, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield name, value


def describe(name, value):
    if name in ("metrics.Metric", "families.Family"):
        return name
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
    ]
    signature = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    if not dataclasses.is_dataclass(value):
        return name + signature
    attributes = [field.name for field in dataclasses.fields(value)]
    attributes += [key for key, member in vars(value).items() if isinstance(member, property)]
    shown = " ".join(f".{key}" for key in attributes if not key.startswith("_"))
    returned_only = name in ("Advantages", "Evaluation", "Improvement")
    return f"{name}{'' if returned_only else signature} {shown}"


def interface():
    lines = [describe(*item) for item in public_names()]
    program = typer.main.get_command(app)
    for name, command in [*program.commands.items(), ("", program)]:
        words = "confbound", name, *(flag for option in command.params for flag in option.opts)
        lines.append(" ".join(filter(None, words)))
    return lines
