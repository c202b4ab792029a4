"""Uploads and downloads, through a folder that stands for the bucket. test_s3.py has a real server."""

import http.server
import os
import random
import threading
import urllib.parse

import pytest
import traces

import gpuviz
from gpuviz.formats import object_store, stored_parts
from gpuviz.formats.object_store import Store, urls_for_arrow
from gpuviz.formats.read.download import Download
from gpuviz.recording.upload.uploader import Upload


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """As in a store, an object can be written under any folder. Parts are small, so that small files have many."""
    (folder := tmp_path / "bucket").mkdir()
    writer = Store.writer

    def with_its_folder(store, name):
        if folder.exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return writer(store, name)

    monkeypatch.setattr(Store, "writer", with_its_folder)
    monkeypatch.setattr(stored_parts, "TAIL_SIZES", (100, 300, 900))
    monkeypatch.setattr(stored_parts, "LARGEST_PART", 2000)
    return folder


def objects(bucket):
    return [each for each in bucket.rglob("*") if each.is_file()]


def grow(file, data):
    with file.open("ab") as output:
        output.write(data)


def trim(file, data):
    (new := file.with_name("new")).write_bytes(data)
    new.replace(file)


def copy_of(bucket, name):
    (download := Download(bucket.as_uri())).fetch()
    found = (download.path / name).read_bytes(), download.warning
    download.remove()
    return found


def before_each_read(monkeypatch, action):
    """Returns the list of the objects that have been opened."""
    read, reader = [], Store.reader

    def after_the_action(store, name):
        read.append(name)
        action(len(read))
        return reader(store, name)

    monkeypatch.setattr(Store, "reader", after_the_action)
    return read


@pytest.mark.parametrize("seed", range(4))
def test_the_copy_keeps_up_through_outages_and_rewrites(tmp_path, bucket, seed):
    choose, file = random.Random(seed), tmp_path / "a.gpuviz"
    upload, download, most_parts = Upload(Store(bucket.as_uri()), file), Download(bucket.as_uri()), 0
    for _ in range(300):
        if choose.random() < 0.01:  # Trimming puts a new file in the old one's place.
            trim(file, choose.randbytes(choose.choice((50, 950, 5000))))
        grow(file, choose.randbytes(choose.randrange(1, 100)))
        if choose.random() < 0.1:
            away = bucket.rename(tmp_path / "away")
            with pytest.raises(gpuviz.GpuvizError):
                upload.send_new_bytes()
            away.rename(bucket)
            continue
        upload.send_new_bytes()
        upload.delete_outdated() if choose.random() < 0.9 else None
        most_parts = max(most_parts, len(objects(bucket)))
        if choose.random() < 0.3:
            download.update(recordings_only=True)
            assert (download.path / upload.name).read_bytes() == file.read_bytes()
    upload.send_new_bytes()
    upload.finish()
    download.update(recordings_only=True)
    assert objects(bucket) == [bucket / upload.name] and most_parts < 30
    assert (download.path / upload.name).read_bytes() == (bucket / upload.name).read_bytes() == file.read_bytes()
    download.remove()


def test_an_upload_that_was_cut_short_is_not_read(tmp_path, bucket):
    traces.write(file := tmp_path / "a.gpuviz", traces.random_rows(0, 500))
    (upload := Upload(Store(bucket.as_uri()), file)).send_new_bytes()
    (bucket / upload.name).write_bytes(file.read_bytes()[:100])
    with Store(bucket.as_uri()).writer(stored_parts.part_name(upload.name, 2, 0, 500)) as output:
        output.write(bytes(500))  # The host died while it uploaded a trimmed file.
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


def test_a_slow_reader_of_a_running_job_reads_no_part_twice(tmp_path, bucket, monkeypatch):
    choose, file = random.Random(0), tmp_path / "a.gpuviz"
    upload = Upload(Store(bucket.as_uri()), file)

    def go_on(size):
        grow(file, choose.randbytes(size))
        upload.send_new_bytes()

    go_on(20_050)
    read = before_each_read(monkeypatch, lambda _: go_on(170))
    copy, warning = copy_of(bucket, upload.name)
    parts = [name for name in read if "tail" not in name]
    assert len(copy) >= 20_050 and file.read_bytes().startswith(copy) and not warning and len(parts) == len(set(parts))


@pytest.mark.parametrize("trims", [3, 1000])
def test_a_job_that_trims_its_file_while_it_is_read_still_opens(tmp_path, bucket, monkeypatch, trims):
    choose, file, versions = random.Random(0), tmp_path / "a.gpuviz", []
    upload = Upload(Store(bucket.as_uri()), file)

    def now_and_then(reads):
        if not reads % 5 and len(versions) <= trims:
            versions.append(choose.randbytes(20_050))
            trim(file, versions[-1])
            upload.send_new_bytes()
            upload.delete_outdated()

    now_and_then(0)
    before_each_read(monkeypatch, now_and_then)
    copy, warning = copy_of(bucket, upload.name)
    if trims == 3:
        assert (copy, warning) == (file.read_bytes(), None)
    else:
        assert copy and any(each.startswith(copy) for each in versions) and "only the start of a-" in warning


def test_an_object_that_cannot_be_read_is_an_error(tmp_path, bucket, monkeypatch):
    def denied(_):
        raise OSError("access denied")

    grow(file := tmp_path / "a.gpuviz", bytes(50))
    Upload(Store(bucket.as_uri()), file).send_new_bytes()
    before_each_read(monkeypatch, denied)
    with pytest.raises(gpuviz.GpuvizError, match="access denied"):
        (download := Download(bucket.as_uri())).fetch()
    download.remove()


def store_flat(bucket, data, generation, spans):
    """Store parts as earlier versions did."""
    for start, end in spans:
        (bucket / f"a-1.gpuviz.part-{generation}-{start}-{end}").write_bytes(data[start:end])


def test_what_earlier_versions_stored_opens_whole(tmp_path, bucket):
    traces.write(file := tmp_path / "a.gpuviz", traces.random_rows(0, 500))
    data = file.read_bytes()
    store_flat(bucket, bytes(9000), 1, [(0, 8000), (8000, 9000)])  # It was trimmed since.
    store_flat(bucket, data, 2, [(0, 800), (700, 800), (800, 900), (900, 1000), (800, 1000), (1000, len(data))])
    (bucket / "a-1.gpuviz.part-3-0-500").write_bytes(b"cut")
    (bucket / "a-1.gpuviz").write_bytes(data[:100])
    assert copy_of(bucket, "a-1.gpuviz") == (data, None)
    (bucket / "a-1.gpuviz").write_bytes(data)
    (bucket / "a-1.gpuviz.part-2-800-1000").unlink()
    (bucket / "a-1.gpuviz.part-2-800-900").unlink()
    assert copy_of(bucket, "a-1.gpuviz") == (data, None)


def test_an_earlier_versions_job_opens_while_it_merges_its_parts(bucket, monkeypatch):
    data = random.Random(0).randbytes(1000)
    store_flat(bucket, data, 1, [(0, 800), (800, 850), (850, 900), (900, 950)])

    def merge(reads):
        if reads == 3:
            for part in bucket.glob("*.part-1-[89]*"):
                part.unlink()
            store_flat(bucket, data, 1, [(800, 1000)])

    read = before_each_read(monkeypatch, merge)
    assert copy_of(bucket, "a-1.gpuviz") == (data, None) and len(read) == len(set(read))


PROFILES = """
[default]
region = eu-west-1
[profile minio]
endpoint_url = http://127.0.0.1:1
region = here
[profile split]
endpoint_url = http://127.0.0.1:1
services = mine
[services mine]
s3 =
  endpoint_url = http://127.0.0.1:2
"""


@pytest.mark.parametrize(
    ("variables", "query", "expected"),
    [
        ({}, "", [(None, None), (None, "eu-west-1")]),
        ({}, "?region=mine", [(None, "mine")]),
        ({"AWS_PROFILE": "minio"}, "", [("http://127.0.0.1:1", "here")]),
        ({"AWS_PROFILE": "minio", "AWS_REGION": "there"}, "?endpoint_override=127.0.0.1:4", [("127.0.0.1:4", "there")]),
        ({"AWS_PROFILE": "split"}, "", [("http://127.0.0.1:2", None)]),
        ({"AWS_PROFILE": "split", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:3"}, "", [("http://127.0.0.1:3", None)]),
        ({"AWS_PROFILE": "split", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, "", [(None, None)]),
        ({"AWS_PROFILE": "missing"}, "", [(None, None)]),
    ],
)
def test_the_endpoint_and_region_come_from_where_aws_tools_look(tmp_path, monkeypatch, variables, query, expected):
    """No store is opened here."""
    (config := tmp_path / "config").write_text(PROFILES)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {"AWS_CONFIG_FILE": str(config), **variables}.items():
        monkeypatch.setenv(name, value)
    options = [dict(urllib.parse.parse_qsl(url.partition("?")[2])) for url in urls_for_arrow(f"s3://b/run{query}")]
    assert [(each.get("endpoint_override"), each.get("region")) for each in options] == expected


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
