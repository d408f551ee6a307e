"""`release`: a model's weights alone, under bare names, in a file that loads anywhere."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchrelay._atomic import atomic_file, atomic_folder
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._names import bare_names, removed_segments
from torchrelay._text import counted, listed, printable, size_text
from torchrelay.formats import safetensors
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.safetensors import Streamed
from torchrelay.formats.source import StrPath, as_path, open_source
from torchrelay.weights.edits.cast import cast, target_dtype
from torchrelay.weights.networks import lua_nn
from torchrelay.weights.output import pretrained
from torchrelay.weights.output import target as outputs
from torchrelay.weights.output.pretrained import Companions
from torchrelay.weights.report.parts import left_out, source_size
from torchrelay.weights.report.progress import Advance, progress_bar
from torchrelay.weights.select.choose import BARE_KEY, TOP_LEVEL, Weights, choose_weights, tied_names


@dataclass(frozen=True)
class ReleaseReport:
    """What a release kept, dropped and renamed. Sizes are in bytes."""

    source: Path
    output: Path
    format: str  # the source's
    source_size: int
    output_size: int
    tensors: int  # names in the state_dict, tied ones included
    elements: int  # tied tensors count once
    dtypes: dict[str, int]  # how many tensors of each type were written
    select: str = TOP_LEVEL  # where the weights were found
    renamed: dict[str, str] = field(default_factory=dict)  # new names, by old name
    tied: list[list[str]] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # sizes by dotted key or file name, the largest first
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        where = "" if self.select == TOP_LEVEL else f" from {self.select!r}"
        kept = f"{counted(self.tensors, 'tensor')}{where}, {counted(self.elements, 'element')}"
        rows = [("kept", f"{kept} ({', '.join(self.dtypes)})" if self.dtypes else kept)]
        if self.renamed:
            removed = dict.fromkeys(part for pair in self.renamed.items() for part in removed_segments(*pair))
            rows.append(("renamed", f"{counted(len(self.renamed), 'name')} lost {listed(removed, 5)}"))
        rows += [("tied", " = ".join(names[:5]) + " = ..." * (len(names) > 5)) for names in self.tied[:5]]
        if self.tied[5:]:
            rows.append(("tied", f"and {counted(len(self.tied) - 5, 'more group')}"))
        if self.dropped:
            parts = [f"{name} ({size_text(size)})" if size >= 100 else name for name, size in self.dropped.items()]
            rows.append(("dropped", ", ".join(parts[:10]) + f" and {len(parts) - 10:,} more" * (len(parts) > 10)))
        rows += [("note", note) for note in self.notes]
        rows.append(("size", f"{size_text(self.source_size)} -> {size_text(self.output_size)}"))
        lines = [f"Released {self.source} ({self.format}) to {self.output}", *(f"  {a:8} {b}" for a, b in rows)]
        return "\n".join(map(printable, lines))


def release(
    source: StrPath,
    output: StrPath | None = None,
    *,
    select: str | None = None,
    dtype: object = None,
    keep_names: bool = False,
    strip_prefix: str | None = None,
    untie: bool = False,
    config_from: StrPath | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    progress: bool = False,
) -> ReleaseReport:
    """Write a checkpoint's weights under bare names, without its training state. No code from the file is run.

    Args:
        source: A checkpoint file or folder, of any supported format.
        output: A `.safetensors` or `.pt` file, or a folder. By default `NAME_release.safetensors`, beside the source;
            a transformers folder gives a folder, and a Torch7 file gives `NAME_release.t7`.
        select: The dotted key of the weights, where the source holds several sets.
        dtype: "float32", "float16" or "bfloat16", or that `torch.dtype`, for the floating tensors.
        keep_names: Leave wrappers such as `module.` in the names.
        strip_prefix: One more prefix to remove, such as Lightning's "model.".
        untie: Store a tied tensor under each of its names.
        config_from: A folder whose config and tokenizer files go into the output folder.
        max_shard_size: The most bytes of tensors in one file of the output folder, such as "5GB".
        force: Replace an existing output, once the new one is complete.
        progress: Show a progress bar, if standard error is a terminal.

    Example:
        report = tr.release("last.ckpt", "model.safetensors", select="ema", dtype="bfloat16")
        print(report)
    """
    path = as_path(source)
    target = None if dtype is None else target_dtype(dtype)
    shard_size = None if max_shard_size is None else pretrained.parse_size(max_shard_size)
    form = None if output is None else outputs.form_of(output)
    needs_folder = config_from is not None or shard_size is not None
    if needs_folder and form not in (None, "folder"):
        raise UsageError(f"--config-from and --max-shard-size need a folder, and {output} is a file. Name a folder.")
    with open_source(path) as contents:
        is_pretrained = pretrained.has_config(path) and any(
            pretrained.WEIGHTS.fullmatch(file.path.name) for file in contents.files
        )
        if form is None:
            form = "folder" if needs_folder or is_pretrained else "t7" if contents.is_torch7 else "safetensors"
        destination = outputs.default_output(path, form) if output is None else as_path(output)
        if form == "t7":
            if select is not None or target or keep_names or strip_prefix or untie:
                raise UsageError(
                    "A .t7 release keeps the whole file, so it takes no option that chooses, casts or renames "
                    "weights. Add -o NAME.safetensors to write the weights alone."
                )
            return _release_torch7(path, contents, destination, force=force, progress=progress)
        if target is None and contents.is_torch7:
            target = target_dtype("float32")  # Torch7 defaults to double, and its releases are float
        outputs.check_output(destination, path, contents, force=force)
        weights = choose_weights(contents, select=select, keep_names=keep_names, strip_prefix=strip_prefix)
        companions = Companions.find(_config_folder(path, config_from) if form == "folder" else None)
        # from_pretrained restores only the ties that the config asks for, and fills other gaps with random numbers.
        untie = untie or companions.config.get("tie_word_embeddings") is False
        ties = tied_names(weights.tensors)
        aliases = {} if untie else {alias: names[0] for names in ties for alias in names[1:]}
        if form != "pt":
            aliases = {k: v for k, v in aliases.items() if safetensors.is_alias(k, v, {v: None})}
        tensors = {name: cast(name, t, target) for name, t in weights.tensors.items() if name not in aliases}
        job = _Job(contents, weights, tensors, aliases, _metadata(weights, keep_names), destination, force)
        with progress_bar("Releasing", sum(map(pretrained.byte_count, tensors.values())), wanted=progress) as advance:
            if form == "folder":
                size = job.write_folder(companions, target, shard_size, advance)
            else:
                size = job.write_pt(advance) if form == "pt" else job.write_safetensors(advance)
        carried = {companion.name for companion in companions.paths if companion.parent == path}
        return ReleaseReport(
            contents.path,
            destination,
            contents.format,
            source_size(contents),
            size,
            len(weights.tensors),
            _elements(weights.tensors),
            dict(Counter(tensor.dtype.name for tensor in tensors.values())),
            weights.key or TOP_LEVEL,
            {old: new for new, old in weights.stored_names.items() if old != new},
            ties,
            {part.name: part.size for part in left_out(contents, weights) if part.name not in carried}
            | {name: t.nbytes for name, t in weights.left_out.items()},
            [*contents.notes, *weights.notes, *_notes(job, form, bool(ties), companions)],
        )


def release_torch7(source: StrPath, output: StrPath, *, force: bool = False, progress: bool = False) -> ReleaseReport:
    """Release a Torch7 file as a Torch7 file, whatever the output is called."""
    with open_source(source) as contents:
        return _release_torch7(as_path(source), contents, as_path(output), force=force, progress=progress)


def _release_torch7(source: Path, contents: Contents, output: Path, *, force: bool, progress: bool) -> ReleaseReport:
    if not contents.is_torch7:
        raise TorchrelayError(
            f"{source} is in the {contents.format} format, and only a Torch7 file can be released as one. "
            "Run torchrelay release with an output that ends in .safetensors or .pt."
        )
    outputs.check_output(output, source, contents, force=force)
    with progress_bar("Releasing", None, wanted=progress) as advance:
        written = lua_nn().write_release(contents, output, force=force, advance=advance)
    kept, notes, dropped = written.weights, written.notes, dict(written.dropped)
    dtypes = Counter("float32" if tensor.dtype.kind == "float" else tensor.dtype.name for tensor in kept.values())
    sizes = source_size(contents), output.stat().st_size
    return ReleaseReport(
        source, output, contents.format, *sizes, len(kept), _elements(kept), dict(dtypes), dropped=dropped, notes=notes
    )


@dataclass
class _Job:
    """One release's tensors, and the three ways to write them. Each returns the bytes written."""

    contents: Contents
    weights: Weights
    tensors: dict[str, Streamed]  # those to store
    aliases: dict[str, str]  # for each other name, the stored one that it is tied to
    metadata: dict[str, str]
    output: Path
    force: bool

    def write_safetensors(self, advance: Advance) -> int:
        plan = safetensors.layout(self.tensors, {**self.metadata, **self.aliases})
        with atomic_file(self.output, size=plan.size, force=self.force) as out:
            safetensors.write(out, plan, self.tensors, advance)
            self.contents.check_unchanged()
        return plan.size

    def write_pt(self, advance: Advance) -> int:
        from torchrelay.formats.pytorch import writer

        names = {name: self.aliases.get(name, name) for name in self.weights.tensors}
        size = sum(map(pretrained.byte_count, self.tensors.values())) + writer.BYTES_PER_TENSOR * len(names)
        with atomic_file(self.output, size=size, force=self.force) as out:
            writer.write(out, self.tensors, names, self.metadata, advance)
            self.contents.check_unchanged()
            return out.tell()

    def write_folder(
        self, companions: Companions, dtype: DType | None, shard_size: int | None, advance: Advance
    ) -> int:
        plan = pretrained.Folder(self.tensors, self.aliases, self.metadata, companions, dtype, shard_size)
        with atomic_folder(self.output, size=plan.size, force=self.force) as folder:
            pretrained.check_replaceable(self.output)
            plan.write(folder, advance)
            pretrained.carry_over(self.output, folder)
            self.contents.check_unchanged()
            return plan.size


def _config_folder(source: Path, config_from: StrPath | None) -> Path | None:
    if config_from is not None:
        folder = as_path(config_from)
        return folder.parent if folder.name in pretrained.CONFIGS else folder
    folder = source.parent if pretrained.WEIGHTS.fullmatch(source.name) else source
    return folder if pretrained.has_config(folder) else None


def _metadata(weights: Weights, keep_names: bool) -> dict[str, str]:
    """Nothing here depends on the time or the source's path, so that the same input gives the same bytes."""
    metadata = {"format": "pt"}
    if weights.key:
        metadata["torchrelay.select"] = weights.key
    may_look_wrapped = not keep_names and any("module." in name for name in weights.tensors)
    if may_look_wrapped and any(old != new for old, new in bare_names(weights.tensors).items()):
        metadata[BARE_KEY] = "true"
    return metadata


def _elements(tensors: Mapping[str, LazyTensor]) -> int:
    return sum({tensor.identity: tensor.numel for tensor in tensors.values()}.values())


def _notes(job: _Job, form: outputs.Form, has_ties: bool, companions: Companions) -> list[str]:
    notes = []
    if job.aliases:
        how = "" if form == "pt" else " Load with safetensors.torch.load_model, or pass --untie to store every name."
        notes.append(f"Tied tensors are stored once.{how}")
    elif has_ties:
        notes.append("Tied tensors are stored under each of their names.")
    if changed := sum(tensor is not job.weights.tensors[name] for name, tensor in job.tensors.items()):
        notes.append(f"Cast {counted(changed, 'floating tensor')}.")
    if lost := [key for key in job.contents.metadata if key != "format" and not key.startswith("torchrelay")]:
        notes.append(f"The source's metadata is left out: {listed(lost)}.")
    if companions.paths:
        notes.append(f"Copied {listed(path.name for path in companions.paths)}.")
    if form == "folder" and (older := companions.others_in(job.output)):
        notes.append(f"Kept the folder's earlier {listed(older)}. Delete any that belong to another model.")
    if form == "folder" and not pretrained.has_config(job.output):
        notes.append("No config.json came with the weights. from_pretrained needs one: pass --config-from DIR.")
    return notes
