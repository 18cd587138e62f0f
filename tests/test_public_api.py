"""What is promised for good. Run this file to print the current list."""

import inspect

import click
from support import FROZEN

import rxhash
from rxhash import _cli

MODULES = ("callbacks", "distributed", "layouts", "lora", "parity", "tinker", "tokens")


def signature(function):
    found = inspect.signature(function)
    return str(
        found.replace(
            parameters=[each.replace(annotation=each.empty) for each in found.parameters.values()],
            return_annotation=found.empty,
        )
    )


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        is_made_by_users = value is rxhash.StrictWeightChecker or name.endswith("Callback")
        yield name + (signature(value) if is_made_by_users else "")
        for member in sorted({*vars(value), *getattr(value, "__annotations__", ())}):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                yield f"{name}.{member}{signature(method) if inspect.isfunction(method) else ''}"


def commands(command, path):
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from commands(command.get_command(None, name), f"{path} {name}")
    yield from (f"{path} {flag}" for parameter in command.params for flag in parameter.opts)


def public_surface():
    for module in (rxhash, *(getattr(rxhash, name) for name in MODULES)):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from commands(_cli.rxhash, "$ rxhash")


def test_names_signatures_and_flags_are_frozen():
    assert sorted(public_surface()) == (FROZEN / "api.txt").read_text().splitlines()


def test_no_other_module_is_public():
    import pkgutil

    assert {each.name for each in pkgutil.iter_modules(rxhash.__path__) if each.name[0] != "_"} == set(
        MODULES
    )


if __name__ == "__main__":
    print(*sorted(public_surface()), sep="\n")
