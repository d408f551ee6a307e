import json

import pytest
from safetensors.torch import load_file

import torchrelay as tr
from tests.formats.support import assert_same, command, with_aliases
from tests.support.corpus import corpus_files

CAUSES = {
    "damaged_bytes": ["checksum mismatch", "head.weight"],
    "dcp_missing_rank": ["__1_0.distcp", "missing"],
    "empty_file": ["is empty"],
    "gan_ambiguous": ["nets.generator", "nets.discriminator", "--select"],
    "html_page": ["HTML page", "Download it again"],
    "lfs_pointer": ["Git LFS pointer", "git lfs pull"],
    "optimizer_only": ["optimizer state only"],
    "truncated_zip": ["truncated"],
}


@pytest.mark.parametrize("path", corpus_files("checkpoints*/*/case.json"))
@pytest.mark.slow
def test_case(path, tmp_path):
    case = json.loads(path.read_text())
    source, output, arguments = path.parent / case["path"], tmp_path / "out.safetensors", case.get("args") or []
    result = command("release", source, "-o", output, "--json", *arguments)
    if case["outcome"] == "refuse":
        assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
        assert all(words in result.stderr for words in CAUSES[path.parent.name])
        assert not list(tmp_path.iterdir())
        return
    expected = path.parent / "expected.safetensors"
    assert_same(with_aliases(output), load_file(expected))
    assert json.loads(result.stdout)["tied"] == (case.get("tied") or [])
    assert command("diff", source, expected, *arguments).exit_code == 0
    report = tr.inspect(source, check=True)
    assert report.candidates and report.format in str(report)
    assert not report.check.damaged
