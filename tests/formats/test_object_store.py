"""Uploads and downloads, through a folder that stands for the bucket. test_s3.py has a real server."""

import http.server
import random
import threading

import pytest
import traces

import gpuviz
from gpuviz.formats import object_store
from gpuviz.formats.object_store import Store
from gpuviz.formats.read.download import Download
from gpuviz.recording.upload.uploader import Upload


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


def test_a_slow_reader_of_a_running_job_keeps_what_it_has_copied(tmp_path, bucket, monkeypatch):
    file, read, reader = tmp_path / "a.gpuviz", [], Store.reader
    upload = Upload(Store(bucket.as_uri()), file)

    def grow(parts):
        for _ in range(parts):
            with file.open("ab") as output:
                output.write(bytes([upload.sent % 251]) * 10)
            upload.send_new_bytes()
            upload.tidy()

    def while_the_job_goes_on(store, name):
        opened = reader(store, name)
        read.append(name)
        grow(8 if len(read) < 6 else 0)  # The newest parts of the listing are merged away meanwhile.
        return opened

    grow(8 * 8 + 8 + 3)
    monkeypatch.setattr(Store, "reader", while_the_job_goes_on)
    (download := Download(bucket.as_uri())).fetch()
    assert (download.path / upload.name).read_bytes() == file.read_bytes() and len(read) == len(set(read))
    download.remove()


def test_a_google_store_that_throttles_gives_an_error_in_time(monkeypatch):
    class Throttles(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(429)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(object_store, "GCS_RETRIES_FOR_S", 1)
    with http.server.HTTPServer(("127.0.0.1", 0), Throttles) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(gpuviz.GpuvizError, match="RESOURCE_EXHAUSTED|UNAVAILABLE"):
            gpuviz.open(f"gs://anonymous@bucket/run?scheme=http&endpoint_override=127.0.0.1:{server.server_port}")
        server.shutdown()
