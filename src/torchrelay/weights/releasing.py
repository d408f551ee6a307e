"""`release` and `average`: a model's weights alone, under bare names, in a file that loads anywhere."""

import os
from collections.abc import Iterable
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import UsageError
from torchrelay._fs import StrPath, Url, as_location
from torchrelay.formats.folders.companions import CONFIGS
from torchrelay.weights import pipeline
from torchrelay.weights.hub import local_model
from torchrelay.weights.options import Options, Pairs, Texts, as_dtype, as_pairs, as_shares, as_size, as_texts
from torchrelay.weights.report.release import ReleaseReport
from torchrelay.weights.sources import checkpoints_of, reading_errors


def release(
    source: StrPath,
    output: StrPath | None = None,
    *,
    select: str | None = None,
    best: bool = False,
    dtype: object = None,
    keep_dtype: Texts | None = None,
    keep_names: bool = False,
    strip_prefix: str | None = None,
    exclude: Texts | None = None,
    rename: Pairs | None = None,
    merge_into: StrPath | None = None,
    metadata: Pairs | None = None,
    keep: Texts | None = None,
    keep_metadata: bool = False,
    untie: bool = False,
    keep_gradients: bool = False,
    config_from: StrPath | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    progress: bool = False,
) -> ReleaseReport:
    """Write a checkpoint's weights under bare names, without its training state. No code from the file is run.

    Globs match whole bare names, before any renaming. One that matches nothing is an error, and so are two names that
    would become one. The selected key is recorded in the metadata, as `torchrelay.select`.

    Args:
        source: A checkpoint's file, folder or URL, of any supported format.
        output: A `.safetensors` or `.pt` file, or a folder. By default `NAME_release.safetensors`, beside the source;
            a `save_pretrained` folder gives a folder, and a Torch7 file gives `NAME_release.t7`. For a source that can
            only be read, such as `hf://`, it goes into the current folder.
        select: The dotted key of the weights, where the source holds several sets.
        best: Of the folder of a `Checkpoints` or a Trainer, take the best checkpoint and not the newest.
        dtype: "float64", "float32", "float16" or "bfloat16", or that `torch.dtype`, for the floating tensors.
        keep_dtype: Globs of the tensors that `dtype` leaves as they are.
        keep_names: Leave wrappers such as `module.` in the names.
        strip_prefix: One more prefix to remove, such as Lightning's "model.".
        exclude: Globs of the tensors to leave out.
        rename: New names by glob, such as `{"backbone.*": "encoder.*"}`. Each `*` stands for what its like matched.
        merge_into: The base model that `source`, a LoRA adapter, is folded into: a path, or a name in the local
            Hugging Face cache.
        metadata: Texts to record in the output's metadata, by key.
        keep: Keys of saved plain data, such as a vocabulary, to record in the metadata as JSON.
        keep_metadata: Keep all of the source's metadata, and not only what a loader needs.
        untie: Store a tied tensor under each of its names.
        keep_gradients: In a `.t7` release, keep zeroed gradients, so that Torch7 can go on training it.
        config_from: The folder, or cached model, whose config and tokenizer files go into the output folder. With
            `merge_into`, the folder that holds `adapter_config.json`.
        max_shard_size: The most bytes of tensors in one file of the output folder, such as "5GB".
        force: Replace an existing output, once the new one is complete.
        progress: Show a progress bar, if standard error is a terminal.

    Returns:
        What was kept, renamed and dropped.

    Raises:
        TorchrelayError: The output would not be the source's model, or cannot be written. Nothing has then changed.

    Example:
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        torch.save({"model": model.state_dict(), "epoch": 3}, "last.pt")
        print(tr.release("last.pt", "encoder.safetensors", exclude="1.*", dtype="bfloat16", force=True))
    """
    path = as_location(source)
    options = _options(
        select=select,
        best=best,
        dtype=dtype,
        keep_dtype=keep_dtype,
        keep_names=keep_names,
        strip_prefix=strip_prefix,
        exclude=exclude,
        rename=rename,
        merge_into=merge_into,
        metadata=metadata,
        keep=keep,
        keep_metadata=keep_metadata,
        untie=untie,
        keep_gradients=keep_gradients,
        config_from=config_from,
        max_shard_size=max_shard_size,
        force=force,
        progress=progress,
    )
    return pipeline.run([path], output, options, named_after=path)


def average(
    sources: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    *,
    last: int | None = None,
    best: int | bool = False,
    weight: Iterable[float] | None = None,
    **options: Any,
) -> ReleaseReport:
    """Release the mean of several checkpoints of one model, which may be of different formats.

    Floating tensors are added in float64, and ties are kept. The others, such as counters, come from the last source.
    LoRA adapters give an adapter whose update is the mean of theirs.

    Args:
        sources: Two or more checkpoints; or with `last` or `best`, the folder of a `Checkpoints` or of a Trainer.
        output: As for `release`. By default it is called `NAME_average`, after the last source or the folder.
        last: How many of the folder's newest checkpoints to take.
        best: How many of the folder's best checkpoints to take. True takes the best of each of several folders.
        weight: A number for each source, in proportion to which it counts. A folder's checkpoints go oldest first.
        **options: Those of `release`.

    Raises:
        MismatchError: The sources differ in a tensor's name or shape.

    Example:
        import torch

        for epoch in (1, 2):
            torch.save(torch.nn.Linear(4, 2).state_dict(), f"epoch{epoch}.pt")
        print(tr.average(["epoch1.pt", "epoch2.pt"], "mean.safetensors", force=True))
    """
    is_one = isinstance(sources, str | os.PathLike | Url) or not isinstance(sources, Iterable)
    paths = [as_location(each) for each in ([sources] if is_one else sources)]  # type: ignore[arg-type, union-attr]
    is_ranked = not isinstance(best, bool | None)
    if last is not None and best is not False:
        raise UsageError(f"{option('last')} and {option('best')} each choose the checkpoints. Leave one out.")
    count = best if is_ranked else last
    if len(paths) != 1 if count is not None else len(paths) < 2:
        raise UsageError(
            f"An average needs a list of two or more sources, or one run's folder and a count for {option('last')} or "
            f"{option('best')}."
        )
    with reading_errors(paths[0]):
        chosen = paths if count is None else checkpoints_of(paths[0], count, best=is_ranked)
    checked = _options(**options, best=best is True, weight=as_shares(weight, len(chosen)))
    return pipeline.run(chosen, output, checked, named_after=paths[-1], suffix="average")


def release_torch7(source: StrPath, output: StrPath, *, force: bool = False, progress: bool = False) -> ReleaseReport:
    """Release a Torch7 file as a Torch7 file, whatever the output is called."""
    path = as_location(source)
    return pipeline.run([path], output, Options(force=force, progress=progress), named_after=path, form="t7")


def _options(**given: Any) -> Options:
    """From the forms that a caller may give."""
    config_from = local_model(given.get("config_from"))
    checked: dict[str, Any] = {
        "dtype": as_dtype(given.get("dtype")),
        "max_shard_size": as_size(given.get("max_shard_size")),
        "merge_into": local_model(given.get("merge_into")),
        "config_from": config_from.parent if config_from and config_from.name in CONFIGS else config_from,
        **{name: as_texts(name, given.get(name)) for name in ("exclude", "keep_dtype", "keep")},
        **{name: as_pairs(name, given.get(name)) for name in ("rename", "metadata")},
    }
    return Options(**given | checked)
