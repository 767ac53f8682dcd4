"""What is particular to S3: odd keys, local copies, regions, credentials, requests and faults."""

import json
import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from cmr.errors import AccessError, ChangedError, MissingError, UnavailableError, UsageError
from cmr.services.aws.localstack import aim_at_localstack
from cmr.services.aws.s3 import S3Store
from cmr.services.interfaces import Entry, Span
from tests.services.scripted import HANG_UP, Reply, xml_error

URL = "s3://bucket/key"
ABOUT = {"ETag": '"v1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
FILE = Reply(200, "data", ABOUT)
COPIED = Reply(200, '<CopyObjectResult><ETag>"v1"</ETag></CopyObjectResult>', ABOUT)


@pytest.fixture
def store():
    return S3Store()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("cmr.services.aws.s3._OPENING_BYTES", 2)
    monkeypatch.setattr("cmr.services.aws.s3._PART_BYTES", 300)


def listing(keys, token=None):
    files = "".join(
        f"<Contents><Key>{key}</Key><Size>{int(not key.endswith('/'))}</Size><ETag>v</ETag>"
        "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
        for key in keys
    )
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
    return Reply(200, f"<ListBucketResult>{files}{more if token else ''}</ListBucketResult>")


def signer(request):
    key, _, region, *_ = request.headers["authorization"].partition("Credential=")[2].split("/")
    return key, region


def methods(server):
    return [request.method for request in server.requests]


def test_folder_markers_are_skipped(aws, aws_bucket, store):
    for key in ("in/", "in/empty", "in/folder/", "in/folder/file", "in/unused/"):
        aws("s3").put_object(Bucket=aws_bucket.removeprefix("s3://"), Key=key)
    for folder in (aws_bucket, f"{aws_bucket}/in"):
        found = [entry.url for entry in store.walk(folder)]
        assert found == [f"{aws_bucket}/in/empty", f"{aws_bucket}/in/folder/file"]


@pytest.mark.parametrize("key", ["a//b", "a/./b", "a/../b", "/a"])
def test_keys_that_look_like_paths_are_not_tidied(server, store, key):
    server.answer(Reply(200, "", ABOUT))
    store.put(f"s3://bucket/{key}", b"")
    store.get(Span(f"s3://bucket/{key}"))
    store.delete([f"s3://bucket/{key}"])
    assert [request.path for request in server.requests] == [f"/bucket/{key}"] * 3


@pytest.mark.parametrize("odd", ["in/z//file", "in/z/"])
def test_a_listing_goes_on_from_where_obstore_gave_up(server, store, odd):
    keys = [f"in/{n:04}" for n in range(1000)]
    server.answer(listing(keys, "more"), listing([odd, "in/zz"]))
    found = [entry.url.removeprefix("s3://bucket/") for entry in store.walk("s3://bucket/in")]
    assert found == keys + ([] if odd.endswith("/") else [odd]) + ["in/zz"]
    assert "start-after=in%2F0999" in server.requests[-1].path


@pytest.mark.parametrize("size", [0, 2, 1000])
def test_copies_cross_buckets_and_the_local_disk(
    aws, aws_bucket, store, tmp_path, small_parts, size
):
    data, other = Random(size).randbytes(size), f"{aws_bucket}-2"
    aws("s3").create_bucket(Bucket=other.removeprefix("s3://"))
    (tmp_path / "up").write_bytes(data)
    store.copy(f"{tmp_path}/up", f"{aws_bucket}/a +é")
    store.copy(f"{aws_bucket}/a +é", f"{other}/b")
    store.copy(f"{other}/b", f"{tmp_path}/new/down")
    assert (tmp_path / "new/down").read_bytes() == data
    assert list(store.get_all([Span(f"{other}/b", 1), Span(f"{other}/b")])) == [data[1:], data]
    for source, target in [(tmp_path, other), (other, tmp_path), (other, aws_bucket)]:
        with pytest.raises(MissingError, match="absent"):
            store.copy(f"{source}/absent", f"{target}/c")


def test_a_download_never_mixes_versions_or_leaves_a_part(server, store, tmp_path, small_parts):
    opening = Reply(206, "da", ABOUT | {"Content-Range": "bytes 0-1/4"})
    server.answer(opening, xml_error("PreconditionFailed", 412))
    (tmp_path / "file").write_text("old")
    with pytest.raises(ChangedError):
        store.copy(URL, f"{tmp_path}/file")
    assert server.requests[1].headers["if-match"] == '"v1"'
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_each_call_costs_one_request(server, store):
    server.answer(FILE, FILE, FILE, COPIED)
    store.put(URL, bytes(20 << 20))
    assert store.get(Span(URL)) == b"data"
    assert store.stat(URL).size == 4
    store.copy(URL, f"{URL}2")
    assert methods(server) == ["PUT", "GET", "HEAD", "PUT"]


def test_a_copy_past_five_gigabytes_goes_in_parts(server, store):
    def s3(request):
        if request.method == "HEAD":
            return Reply(200, "", ABOUT | {"Content-Length": 6 << 30})
        if request.method == "POST":
            return Reply(200, "<Result><UploadId>1</UploadId></Result>")
        return COPIED if "partNumber" in request.path else xml_error("InvalidRequest", 400)

    server.answer(s3)
    store.copy(URL, f"{URL}2")
    assert server.requests[-1].body.count(b"<PartNumber>") == 12


def test_work_ahead_is_bounded(server, store):
    taken = []

    def spans(size):
        for n in range(1000):
            taken.append(n)
            yield Span(URL, 0, size)

    server.answer(Reply(206, "data", ABOUT | {"Content-Range": "bytes 0-3/4"}))
    for size, most in [(2000, 32), (None, 32), (32 << 20, 3), (1 << 30, 2)]:
        taken.clear()
        assert next(store.get_all(spans(size))) == b"data"
        assert len(taken) == most


def test_a_failed_upload_stops_put_all(server, store):
    files = ((f"{URL}{n}", b"x") for n in range(1000))
    server.answer(xml_error("AccessDenied", 403))
    with pytest.raises(AccessError, match="s3:PutObject"):
        store.put_all(files)
    assert len(list(files)) > 900


def test_a_key_that_a_bulk_delete_leaves_is_not_passed_over(server, store):
    error = "<Error><Key>key</Key><Code>AccessDenied</Code><Message>No.</Message></Error>"
    server.answer(
        Reply(200, f"<DeleteResult>{error}</DeleteResult>"), xml_error("AccessDenied", 403)
    )
    with pytest.raises(AccessError, match="s3:DeleteObject"):
        store.delete([URL, f"{URL}2"])


def test_a_file_replaced_at_the_last_moment_is_not_deleted(server, store):
    server.answer(FILE, xml_error("PreconditionFailed", 412))
    store.delete_version(Entry(URL, 4, '"v1"', 2**32))
    assert methods(server) == ["HEAD", "DELETE"]
    assert server.requests[1].headers["if-match"] == '"v1"'


def test_a_later_file_with_the_same_bytes_is_not_deleted(server, store):
    server.answer(FILE)
    store.delete_version(Entry(URL, 4, '"v1"', 0))
    assert methods(server) == ["HEAD"]


@pytest.mark.parametrize("url", [URL, f"{URL}//odd"])
def test_failures_become_our_errors(server, store, url):
    server.answer(xml_error("SlowDown", 503), HANG_UP, FILE)
    assert store.get(Span(url)) == b"data"
    for reply, kind, words in [
        (xml_error("SlowDown", 503), UnavailableError, "SlowDown"),
        (HANG_UP, UnavailableError, "s3:GetObject"),
        (Reply(200, "da", ABOUT | {"Content-Length": 4}), UnavailableError, "s3:GetObject"),
        (xml_error("NoSuchBucket", 404), MissingError, "bucket of"),
        (xml_error("ExpiredToken", 400), AccessError, "aws sso login"),
        (xml_error("AccessDenied", 403), AccessError, "Allow s3:GetObject"),
    ]:
        server.answer(reply)
        with pytest.raises(kind, match=words):
            store.get(Span(url))


def test_a_head_with_expired_credentials_is_explained(server, store):
    server.answer(Reply(400))
    with pytest.raises(AccessError, match="aws sso login"):
        store.stat(URL)


@pytest.mark.parametrize("url", ["s3://", "s3:///key", "s3://a?b/key", "s3://a b/key"])
def test_a_bad_bucket_name_is_refused(store, url):
    with pytest.raises(UsageError, match="bucket's name"):
        store.get(Span(url))


@pytest.mark.parametrize(
    ("code", "status"), [("PermanentRedirect", 301), ("AuthorizationHeaderMalformed", 400)]
)
def test_a_bucket_is_followed_to_its_region(server, store, code, status):
    region = {"x-amz-bucket-region": "eu-west-2"}
    there, elsewhere = Reply(200, "data", ABOUT | region), xml_error(code, status, region)
    server.answer(lambda request: there if signer(request)[1] == "eu-west-2" else elsewhere)
    assert store.get(Span(URL)) == b"data"
    server.requests.clear()
    assert store.get(Span(URL)) == b"data"
    (request,) = server.requests
    assert "object_store" in request.headers["user-agent"]


def test_a_profile_gives_region_endpoint_and_renewed_credentials(
    server, store, tmp_path, monkeypatch
):
    def issue(key, minutes):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "t"}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, "Expiration": expiry} | keys))

    (tmp_path / "config").write_text(
        f"[profile p]\nregion = ap-south-1\nendpoint_url = {server.url}\n"
        f"credential_process = cat {tmp_path}/keys\n"
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "DEFAULT_REGION", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", f"{tmp_path}/config")
    monkeypatch.setenv("AWS_PROFILE", "p")
    monkeypatch.setattr("cmr.services.aws.s3_boto._CREDENTIAL_LIFE", timedelta(0))
    server.answer(FILE)
    for key in ("first", "second"):
        issue(key, minutes=5)
        time.sleep(0.15)  # obstore keeps any credentials for 0.1 s.
        store.get(Span(URL))
        assert signer(server.requests[-1]) == (key, "ap-south-1")
    issue("expired", minutes=-1)
    time.sleep(0.15)
    with pytest.raises(AccessError, match="aws sso login"):
        store.get(Span(URL))


def test_missing_credentials_say_what_to_do(server, store, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(AccessError, match="set AWS_PROFILE"):
        store.get(Span(URL))
    assert server.requests == []


def test_keys_in_the_environment_need_no_boto3(server, dead_endpoint):
    program = (
        "import sys; from cmr.services.aws.s3 import S3Store, Span;"
        f"print(S3Store().get(Span({URL!r})), 'botocore' in sys.modules)"
    )
    server.answer(FILE)
    endpoints = {"AWS_ENDPOINT_URL": dead_endpoint, "AWS_ENDPOINT_URL_S3": server.url}
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | endpoints)
    assert output == b"b'data' False\n"


def test_localstack_is_found_by_its_own_setting(server, store, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("LOCALSTACK_HOST", server.url.removeprefix("http://"))
    aim_at_localstack()
    assert os.environ["AWS_ENDPOINT_URL"] == server.url
    server.answer(FILE)
    assert store.get(Span(URL)) == b"data"
