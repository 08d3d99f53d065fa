"""Prints, as JSON, all that the real torchrun and TorchX take."""

import argparse
import dataclasses
import inspect
import json

from torch.distributed.run import get_args_parser
from torchx import specs
from torchx.cli.main import create_parser, get_default_sub_cmds
from torchx.schedulers import get_scheduler_factories
from torchx.specs.finder import get_components


def flags(parser):
    """Each spelling, with whether it takes a value."""
    actions = [action for action in parser._actions if action.dest not in ("help", "version")]
    return {flag: action.nargs != 0 for action in actions for flag in action.option_strings}


def options(name):
    return [key for key, _ in get_scheduler_factories()[name]("torchx").run_opts()]


def parameters(function):
    all = inspect.signature(function).parameters.values()
    return {
        it.name: None if it.default in (None, it.empty) else str(it.default)
        for it in all
        if it.kind != it.VAR_POSITIONAL
    }


parser = create_parser(get_default_sub_cmds())
(commands,) = (it.choices for it in parser._actions if isinstance(it, argparse._SubParsersAction))
lists = {
    "torchrun": flags(get_args_parser()),
    "torchx": flags(parser),
    "commands": {name: flags(command) for name, command in commands.items()},
    "schedulers": list(get_scheduler_factories()),
    "options": {
        name: options(name) for name in ["local_cwd", "local_docker", "slurm", "kubernetes"]
    },
    "components": {name: parameters(it.fn) for name, it in get_components().items()},
    "resources": {
        name: dataclasses.asdict(make()) for name, make in specs._named_resource_factories.items()
    },
}
print(json.dumps(lists))
