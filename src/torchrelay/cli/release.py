"""`torchrelay release`."""

from typing import Any

import click

from torchrelay.cli import common
from torchrelay.weights import release


@click.command("release")
@click.argument("source", type=common.PATH)
@click.option("--best", is_flag=True, help="Of a run's folder, take the best checkpoint and not the newest.")
@common.release_options
def command(as_json: bool, **options: Any) -> None:
    """Write a checkpoint's weights, without its training state.

    SOURCE is a checkpoint file or folder. By default the output is NAME_release.safetensors, but a save_pretrained
    folder gives a folder, and a Torch7 file a Torch7 file.

    \b
    Examples:
      torchrelay release run --best -o model.safetensors
      torchrelay release last.pth --select state_dict_ema --dtype float16
      torchrelay release last.pth --exclude 'head.*' --rename 'backbone.*=encoder.*'
      torchrelay release last.ckpt --strip-prefix model. --config-from base -o model/
      torchrelay release adapter --merge-into base -o merged/
    """
    common.show(release(**options, progress=True), as_json=as_json)
