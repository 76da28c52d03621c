"""Importing this spares the sidecars and commands that are forked from this process a part of their start."""

import functools

import typer

from ckptd_service import cli
from ckptd_service.api import rest
from ckptd_service.stores import s3

# botocore reads its description of S3, and typer builds the commands from their signatures.
s3.new_session().create_client("s3", aws_access_key_id="made-up", aws_secret_access_key="made-up").close()
typer.main.get_command = functools.cache(typer.main.get_command)
typer.main.get_command(cli.app)


def _made_at_the_first_request(*args, create=rest.create_app):
    """Building the routes is most of a forked sidecar's start, and most tests call none."""
    made = functools.cache(lambda: create(*args))

    async def app(scope, receive, send):
        await made()(scope, receive, send)

    return app


rest.create_app = _made_at_the_first_request
