"""The steps of a release. Each takes lazy weights and gives others, so nothing is read until the output is written.

Steps that few releases take are imported when they are taken, because start-up is much of a small release's time.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from torchrelay._fs import Location, StrPath, as_location
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tree import Contents
from torchrelay.weights.edits.cast import cast, round_updates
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
from torchrelay.weights.sources import is_adapter, open_model, reading_errors


def run(
    paths: Sequence[Location],
    output: StrPath | None,
    options: Options,
    *,
    named_after: Location,
    suffix: str = "release",
    form: Form | None = None,
) -> ReleaseReport:
    """Release one source, or the mean of several. With no `output`, the result is `named_after` with `suffix` added."""
    with reading_errors(named_after), contextlib.ExitStack() as stack:
        form = form or check_form(output, options)
        merges = options.merge_into is not None
        sources = [stack.enter_context(open_model(path, best=options.best, adapter=merges)) for path in paths]
        base = stack.enter_context(open_model(options.merge_into)) if options.merge_into else None
        form = form or natural_form(base or sources[-1])
        path = default_output(named_after, form, suffix) if output is None else as_location(output)
        target = resolve_target(path, form, sources, base, options, named=named_after)
        if target.form == "t7":
            from torchrelay.weights.output.lua import write_t7

            return report_of(*write_t7(sources, target.path, options), target.path)

        sets = [check_ready(_chosen(source, options)) for source in sources]
        sets = [_with_neighbours(each, base, stack) if base or is_adapter(each.sources[0]) else each for each in sets]
        sets = exclude(_merged(sets, base, options, stack) if base else sets, options.exclude)
        weights = round_updates(mean(sets, options.weight), measure=not options.dtype) if base else _mean(sets, options)
        # Torch7 defaults to double, and its releases are float, as its own :float() would make them.
        is_default = options.dtype is None and all(source.is_torch7 for source in sources)
        weights = cast(weights, DTYPES["float32"] if is_default else options.dtype, options.keep_dtype)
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


def _with_neighbours(weights: Weights, base: Contents | None, stack: contextlib.ExitStack) -> Weights:
    from torchrelay.weights.lora.neighbours import with_neighbours

    return with_neighbours(weights, base, stack)


def _merged(sets: Sequence[Weights], base: Contents, options: Options, stack: contextlib.ExitStack) -> list[Weights]:
    """Each adapter is merged by itself, since the mean of products is not the product of means."""
    from torchrelay.weights.lora.merging import merge

    base_weights = _chosen(base, Options())
    return [merge(weights, base_weights, options.config_from, stack) for weights in sets]


def _mean(sets: Sequence[Weights], options: Options) -> Weights:
    sets = [settle_averages(each, selected=options.select is not None) for each in sets]
    if len(sets) == 1:
        return sets[0]
    from torchrelay.weights.lora.averaging import holds_factors, mean_adapter

    if any(holds_factors(each, options.config_from) for each in sets):
        return mean_adapter(sets, options.weight, options.config_from)
    return mean(sets, options.weight)


def _write(weights: Weights, target: Target, options: Options) -> Written:
    if target.form == "folder":
        from torchrelay.weights.output.pretrained import write_folder

        return write_folder(weights, target, options)
    return (write_pt if target.form == "pt" else write_safetensors)(weights, target, options)
