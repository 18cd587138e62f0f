"""The `rxhash sign` command, which signs a model's files and tensors."""

from __future__ import annotations

import click

from .._base.text import label_of
from .._signing.signer import sign_with_progress
from .flags import examples
from .output import progress_bar


@click.command(
    "sign",
    epilog=examples(
        ("Sign a model's folder.", "rxhash sign model --key private.pem -o model.sig"),
        (
            "Check the signature, with the public key.",
            "rxhash verify model --against model.sig --key public.pem",
        ),
    ),
)
@click.argument("source")
@click.option(
    "--key",
    required=True,
    metavar="PRIVATE.pem",
    help="Your private key, on the elliptic curve P-256, P-384 or P-521.",
)
@click.option("-o", "--output", required=True, metavar="MODEL.sig", help="Save the signature to this file.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="GLOB",
    help="Leave files that may change, such as README.md, out of the signature. Repeat it for more.",
)
def command(source: str, key: str, output: str, ignore: tuple[str, ...]) -> int:
    """Sign a model's files and tensors with a private key.

    SOURCE is a folder or a file on this machine. The signature is an OpenSSF Model Signing bundle.
    An encrypted key's password is read from RXHASH_KEY_PASSWORD, or else asked for.
    """
    with progress_bar() as progress:
        manifest = sign_with_progress(source, key, output, ignore, progress)
    print(f"{manifest}  {label_of(source)}")
    return 0
