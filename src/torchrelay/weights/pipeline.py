"""The steps of a release. Each takes lazy weights and gives others, so nothing is read until the output is written.

Steps that few releases take are imported when they are taken, because start-up is much of a small release's time.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchrelay._fs import StrPath, as_path
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.source import open_source
from torchrelay.weights.edits.cast import cast
from torchrelay.weights.edits.mean import mean
from torchrelay.weights.edits.metadata import with_metadata
from torchrelay.weights.edits.names import exclude, rename
from torchrelay.weights.options import Options
from torchrelay.weights.output.files import Written, write_pt, write_safetensors
from torchrelay.weights.output.target import Form, Target, check_form, default_output, natural_form, resolve_target
from torchrelay.weights.report.parts import left_out
from torchrelay.weights.report.release import ReleaseReport, report_of
from torchrelay.weights.select.choose import choose_weights
from torchrelay.weights.select.readiness import check_ready, settle_averages
from torchrelay.weights.select.weights import Weights


def run(
    paths: Sequence[Path],
    output: StrPath | None,
    options: Options,
    *,
    named_after: Path,
    suffix: str = "release",
    form: Form | None = None,
) -> ReleaseReport:
    """Release one source, or the mean of several. With no `output`, the result is `named_after` with `suffix` added."""
    form = form or check_form(output, options)
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(open_source(path, best=options.best, whole=True)) for path in paths]
        base = stack.enter_context(open_source(options.merge_into, whole=True)) if options.merge_into else None
        form = form or natural_form(base or sources[-1])
        path = default_output(named_after, form, suffix) if output is None else as_path(output)
        target = resolve_target(path, form, [*sources, base] if base else sources, options)
        if target.form == "t7":
            from torchrelay.weights.output.lua import write_t7

            return report_of(*write_t7(sources, target.path, options), target.path)

        sets = [check_ready(_chosen(source, options)) for source in sources]
        sets = exclude(_merged(sets, base, options) if base else sets, options.exclude)
        weights = mean(sets if base else [settle_averages(each, selected=options.select is not None) for each in sets])
        # Torch7 defaults to double, and its releases are float, as its own :float() would make them.
        is_default = options.dtype is None and all(source.is_torch7 for source in sources)
        weights = cast(
            weights, DTYPES["float32"] if is_default else options.dtype, options.keep_dtype, saturate=is_default
        )
        weights = with_metadata(rename(weights, options.rename), options, items=sources[-1])
        return report_of(weights, _write(weights, target, options), target.path)


def _chosen(contents: Contents, options: Options) -> Weights:
    weights = choose_weights(
        contents, select=options.select, keep_names=options.keep_names, strip_prefix=options.strip_prefix
    )
    return replace(
        weights,
        metadata=contents.components.get(weights.key, contents).metadata,
        dropped=left_out(contents, weights),
        notes=[*contents.notes, *weights.notes],
    )


def _merged(sets: Sequence[Weights], base: Contents, options: Options) -> list[Weights]:
    """Each adapter by itself, since the mean of products is not the product of means."""
    from torchrelay.weights.edits.adapter import read_adapter
    from torchrelay.weights.edits.lora import merge

    base_weights = _chosen(base, Options())
    return [merge(weights, read_adapter(weights, options.config_from), base_weights) for weights in sets]


def _write(weights: Weights, target: Target, options: Options) -> Written:
    if target.form == "folder":
        from torchrelay.weights.output.pretrained import write_folder

        return write_folder(weights, target, options)
    return (write_pt if target.form == "pt" else write_safetensors)(weights, target, options)
