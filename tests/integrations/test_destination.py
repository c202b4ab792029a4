"""Where a trainer's callback records, for each kind of folder that a trainer can have."""

import subprocess

import pytest

from gpuviz.integrations import destination
from gpuviz.paths import recordings_folder


@pytest.mark.parametrize("scheme", ["", "file://", "local://"])
def test_a_local_folder_is_used(tmp_path, scheme):
    assert destination.under(f"{scheme}{tmp_path}", "gpuviz") == (tmp_path / "gpuviz", None)


def test_a_bucket_stays_a_url():
    assert destination.under("gs://bucket/logs/", "gpuviz") == ("gs://bucket/logs/gpuviz", None)
    assert destination.under("s3://bucket/logs?region=a", "gpuviz") == ("s3://bucket/logs/gpuviz?region=a", None)


@pytest.mark.parametrize(
    "url", ["memory://logs", "sftp://me:xyzzy@host/logs", "s3://key:xyzzy/xyzzy@bucket", "simplecache::s3://bucket"]
)
def test_any_other_url_gives_every_rank_one_local_folder_and_a_reason(url):
    place, why = destination.under(url, "gpuviz")
    assert place.parent == recordings_folder() and "://" in why and "xyzzy" not in f"{place} {why}"
    assert place == destination.under(url, "gpuviz").place != destination.under(f"{url}/2", "gpuviz").place


def test_git_does_not_take_a_recording(tmp_path):
    (folder := tmp_path / "gpuviz").mkdir()
    (folder / "host-1.gpuviz").touch()
    (tmp_path / "train.py").touch()
    destination.keep_out_of_git(folder)
    added = subprocess.check_output("git init -q && git add -n .", shell=True, cwd=tmp_path, text=True)
    assert added == "add 'train.py'\n"
