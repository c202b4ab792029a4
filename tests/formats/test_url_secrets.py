"""A URL with credentials is refused at every door, and its secret is repeated nowhere."""

import random
import sys
import traceback
from pathlib import Path

import pytest
import traces

import gpuviz
from gpuviz import cli
from gpuviz.formats import object_store
from gpuviz.formats.read import download
from gpuviz.recording.upload.spool import Spool

WITH_SECRETS = [
    "s3://key:xyzzy@bucket/run",
    "s3://key:xyzzy/xyzzy+xyzzy@bucket/run",
    "s3://key:/xyzzy@bucket",
    "s3://key:xyzzy?xyzzy@bucket/run",
    "s3://key:[xyzzy# xyzzy)xyzzy@bucket/run",
    "s3://key%3Axyzzy%2Fxyzzy%40bucket/run",
    "s3://XYZZY/xyzzy@bucket/run",
    "s3://bucket/run?secret_key=xyzzy",
    "s3://bucket/run?region=a&X-Amz-Signature=xyzzy",
    "s3://bucket/run?endpoint_override=key:xyzzy%40127.0.0.1",
    "s3://bucket/run#xyzzy",
    "gs://xyzzy@bucket/run",
    "gs://anonymous:xyzzy@bucket/run",
    "gs://bucket/run?Password=xyzzy",
]
NOT_TAKEN = [
    "hdfs://key:xyzzy@cluster/run",
    "S3://key:xyzzy@bucket/run",
    " s3://key:xyzzy@bucket/run",
    "git+https://key:xyzzy@host/run",
    "simplecache::s3://key:xyzzy@bucket/run",
    "ftp://key:xyzzy\0@host/run",
    Path("s3://key:xyzzy@bucket/run"),
]


@pytest.fixture(autouse=True)
def no_store_is_reached(monkeypatch, tmp_path):
    """If a URL slipped through, the test must fail before any request is made."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "Store", lambda url: pytest.fail("the URL was accepted"))
    monkeypatch.setattr(Spool, "start_uploading", lambda spool, url: pytest.fail("the URL was accepted"))


def refusal(use, url):
    with pytest.raises(gpuviz.GpuvizError) as caught:
        use(url)
    assert "xyzzy" not in "".join(traceback.format_exception(caught.value)).lower()
    return str(caught.value)


@pytest.mark.parametrize("use", [gpuviz.open, gpuviz.record])
def test_credentials_are_refused_and_not_repeated(use):
    assert all("credentials" in refusal(use, url) for url in WITH_SECRETS)


@pytest.mark.parametrize("use", [gpuviz.open, gpuviz.record])
def test_another_scheme_is_not_taken_for_a_folder(use):
    assert all("only recording and opening take s3:// and gs://" in refusal(use, url) for url in NOT_TAKEN)


def test_a_secret_may_hold_any_character():
    choose = random.Random(0)
    for _ in range(2000):
        secret = "".join(choose.choices([*"/@:?#&=%+[] \n\\.℀", "%2F", "region=", "xyzzy"], k=choose.randrange(1, 9)))
        assert "credentials" in refusal(object_store.checked, f"s3://key:{secret}@bucket/run")


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket",
        "s3://Old_Bucket/run",
        "s3://bucket/ada@example.org/2026-01-01T12:00",
        "s3://bucket/tokenizer/secret-project?region=eu-west-1&endpoint_override=127.0.0.1:9000&scheme=http",
        "gs://anonymous@bucket/run",
    ],
)
def test_an_ordinary_url_passes(url):
    assert object_store.checked(url) == url


@pytest.mark.parametrize(
    "command",
    [
        *("report URL", "report URL --follow", "view URL", "what-if URL", "diff a.gpuviz URL"),
        *("export URL b.json", "export a.gpuviz URL", "run -o URL job.py", "run -o URL -- true"),
        *("URL", "report a.gpuviz URL", "run URL job.py"),  # These have it in the wrong place.
    ],
)
def test_no_command_prints_the_secret(command, tmp_path, monkeypatch, capsys):
    traces.write(tmp_path / "a.gpuviz", traces.random_rows(0, 10))
    (tmp_path / "job.py").touch()
    monkeypatch.setenv("GPUVIZ_DEBUG", "1")
    for url in (*WITH_SECRETS, NOT_TAKEN[0]):
        monkeypatch.setattr(sys, "argv", ["gpuviz", *(url if word == "URL" else word for word in command.split())])
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        printed = "".join(capsys.readouterr())
        assert "://" in printed and "xyzzy" not in printed.lower()
