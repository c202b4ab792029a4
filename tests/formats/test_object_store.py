"""Uploads and downloads, through a folder that stands for the bucket. test_s3.py has a real server."""

import random

import pytest
import traces

import gpuviz
from gpuviz.formats.object_store import Store
from gpuviz.formats.read.download import Download
from gpuviz.formats.write.upload import Upload


@pytest.fixture
def bucket(tmp_path):
    (folder := tmp_path / "bucket").mkdir()
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_the_copy_keeps_up_through_outages_merges_and_rewrites(tmp_path, bucket, seed):
    choose, file = random.Random(seed), tmp_path / "a.gpuviz"
    upload, download, most_parts = Upload(Store(bucket.as_uri()), file), Download(bucket.as_uri()), 0
    for _ in range(300):
        if choose.random() < 0.01:  # Trimming puts a new file in the old one's place.
            (new := tmp_path / "new").write_bytes(choose.randbytes(50))
            new.replace(file)
        with file.open("ab") as output:
            output.write(choose.randbytes(choose.randrange(1, 100)))
        if choose.random() < 0.1:
            away = bucket.rename(tmp_path / "away")
            with pytest.raises(gpuviz.GpuvizError):
                upload.send_new_bytes()
            away.rename(bucket)
            continue
        upload.send_new_bytes()
        upload.tidy() if choose.random() < 0.9 else None
        most_parts = max(most_parts, len(list(bucket.iterdir())))
        if choose.random() < 0.3:
            download.update(recordings_only=True)
            assert (download.path / upload.name).read_bytes() == file.read_bytes()
    upload.send_new_bytes()
    upload.finish()
    download.update(recordings_only=True)
    assert list(bucket.iterdir()) == [bucket / upload.name] and most_parts < 30
    assert (download.path / upload.name).read_bytes() == (bucket / upload.name).read_bytes() == file.read_bytes()
    download.remove()


def test_an_upload_that_was_cut_short_is_not_read(tmp_path, bucket):
    traces.write(file := tmp_path / "a.gpuviz", traces.random_rows(0, 500))
    (upload := Upload(Store(bucket.as_uri()), file)).send_new_bytes()
    (bucket / upload.name).write_bytes(file.read_bytes()[:100])
    (bucket / f"{upload.name}.part-2-0-500").write_bytes(b"cut")
    (download := Download(bucket.as_uri())).fetch()
    assert gpuviz.open(download.path).report()["devices"][0]["events"] == 500
    download.remove()


def test_two_recordings_with_one_file_name_are_both_kept(tmp_path, bucket):
    """Every container of an image can have the same host name and pid."""
    for seed, events in enumerate((500, 300)):
        (spool := tmp_path / f"spool{seed}").mkdir()
        traces.write(file := spool / "host-1.gpuviz", traces.random_rows(seed, events))
        (upload := Upload(Store(bucket.as_uri()), file)).send_new_bytes()
        upload.finish()
    (download := Download(bucket.as_uri())).fetch()
    assert sorted(gpuviz.open(file).report()["devices"][0]["events"] for file in download.path.iterdir()) == [300, 500]
    download.remove()
