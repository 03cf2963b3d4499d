"""``nexus-trio keygen``."""

import click

from .._config.settings import PREFIX, variable
from .._errors import ConfigError
from .._security.key import key_path, new_key, write_new_key


@click.command()
@click.option("--print", "only_print", is_flag=True, help="Print a new key, and write no file.")
@click.option("--force", is_flag=True, help="Replace the key file if there is one.")
def keygen(only_print: bool, force: bool) -> None:
    """Make a cluster key, and write it to your key file."""
    if only_print:
        if force:
            raise click.UsageError("--print writes no file, so --force has nothing to replace")
        click.echo(new_key())
        return
    try:
        write_new_key(path := key_path(), replace=force)
    except FileExistsError:
        raise ConfigError(
            f"there is a key in {path} already. Copy that file to the other hosts, or replace it "
            "with --force."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"the key file cannot be written ({error}). Use --print, and set {PREFIX}KEY."
        ) from error
    click.echo(f"Wrote a new key to {path}. Copy that file to every host, with mode 0600.")
    if variable("key"):
        click.echo(f"{PREFIX}KEY is set, and is used in its place until you unset it.", err=True)
