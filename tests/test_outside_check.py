"""The check by other families' models: it must read replies as our own detector does."""

import os

import pytest
import torch
from outside_check import OutsideReader, check, embed
from publish import publish

from features import Reader
from files import read_json
from run import Run, settings_for


def test_replies_packed_behind_a_mask_are_read_as_if_alone(finished, tiny):
    run = Run(settings_for({"out": str(finished), "dtype": "float32"}))
    rows, groups = run.rows("test")[:2], [["no", "it is my turn", "you"], ["the end", "x"]]
    ours = Reader(run, str(tiny)).features(rows, groups)
    theirs = OutsideReader(run, str(tiny)).features(rows, groups)
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)


def test_embeddings_keep_their_order_and_ignore_padding(tiny):
    texts = ["a rather longer text than the others", "no", "it is"]
    alone = torch.cat([embed([text], str(tiny)) for text in texts])
    torch.testing.assert_close(embed(texts, str(tiny)), alone, atol=1e-4, rtol=1e-4)


def test_its_figures_are_published_unless_stale(copy, tiny, tmp_path):
    path = check(Run(settings_for({"out": str(copy)})), str(tiny), str(tiny))
    assert "minus_sft" in read_json(path)["systems"]["turing"]["outside_detector"]
    assert "Cosine to the real reply" in publish(copy, tmp_path / "published")
    os.utime(path, (0, 0))
    with pytest.raises(ValueError, match="older than the replies"):
        publish(copy, tmp_path / "published")
