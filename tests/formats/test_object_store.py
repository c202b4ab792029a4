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
            assert (download.path / file.name).read_bytes() == file.read_bytes()
    upload.send_new_bytes()
    upload.finish()
    download.update(recordings_only=True)
    assert list(bucket.iterdir()) == [bucket / file.name] and most_parts < 30
    assert (download.path / file.name).read_bytes() == (bucket / file.name).read_bytes() == file.read_bytes()
    download.remove()


def test_an_upload_that_was_cut_short_is_not_read(tmp_path, bucket):
    traces.write(file := tmp_path / "a.gpuviz", traces.random_rows(0, 500))
    Upload(Store(bucket.as_uri()), file).send_new_bytes()
    (bucket / "a.gpuviz").write_bytes(file.read_bytes()[:100])
    (bucket / "a.gpuviz.part-2-0-500").write_bytes(b"cut")
    (download := Download(bucket.as_uri())).fetch()
    assert gpuviz.open(download.path).report()["devices"][0]["events"] == 500
    download.remove()


@pytest.mark.parametrize("url", ["s3://key:xyzzy@bucket/run", "s3://bucket/run?secret_key=xyzzy"])
@pytest.mark.parametrize("use", [gpuviz.open, gpuviz.record])
def test_credentials_in_a_url_are_refused_and_not_repeated(url, use):
    with pytest.raises(gpuviz.GpuvizError, match="credentials") as caught:
        use(url)
    assert "xyzzy" not in str(caught.value)


def test_another_scheme_is_not_taken_for_a_folder():
    with pytest.raises(gpuviz.GpuvizError, match="only recording and opening take s3:// and gs://"):
        gpuviz.record("hdfs://cluster/run")
