"""The command line. Other packages' subcommands come from entry points, when they are used."""

import os
from importlib.metadata import entry_points
from typing import Any

import click

from .._errors import NexusError
from .._ungrouped import ungrouped
from .keygen import keygen
from .run import run

_GROUP = "nexus_trio.commands"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_GROUP).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            for entry in entry_points(group=_GROUP, name=cmd_name):
                self.add_command(entry.load(), cmd_name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with ungrouped():
                return super().invoke(ctx)
        except NexusError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nexus-trio")
def main() -> None:
    """Run and measure nexus-trio jobs."""
    # If a standard stream is closed, the next socket would take its number and get its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


main.add_command(keygen)
main.add_command(run)
