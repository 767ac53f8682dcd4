"""What every implementation of `Store` must do."""

import threading
import time
from random import Random

import pytest

from cmr.errors import ChangedError, MissingError
from cmr.services.interfaces import Span

ODD_NAMES = [
    *("a b", "a+b", "a%20b", "a%2Fb", "100%", "a#b", "a?b=c", "a[1]", "a*{x}", "a&<b>'\"", "a\\b"),
    *("café", "日本/😀", " spaces ", "tab\tbed", "...", "day=1/~x;y"),
]


@pytest.fixture
def store(workspace):
    return workspace.store


@pytest.fixture
def root(workspace):
    return f"{workspace.url}/files"


def urls(entries):
    return sorted(entry.url for entry in entries)


@pytest.mark.parametrize("name", ["plain", "odd\tkey"])
def test_a_span_is_cut_as_a_slice(store, root, name):
    url = f"{root}/{name}"
    cuts = [(0, None), (3, None), (10, None), (11, None), (0, 0), (2, 5), (5, 2), (9, 99), (10, 12)]
    for data in (b"0123456789", b""):
        store.put(url, data)
        expected = [data[start:stop] for start, stop in cuts]
        assert [store.get(Span(url, *cut)) for cut in cuts] == expected
        version = store.stat(url).version
        assert list(store.get_all(Span(url, *cut, version) for cut in cuts)) == expected


@pytest.mark.parametrize("name", ["plain", "odd\tkey"])
def test_a_missing_or_changed_file_is_an_error_for_any_span(store, root, name):
    url = f"{root}/{name}"
    store.put(url, b"the first")
    version = store.stat(url).version
    store.put(url, b"next")
    for cut in [(0, None), (1, 3), (0, 0), (6, 8)]:
        with pytest.raises(ChangedError, match=name):
            store.get(Span(url, *cut, version))
        with pytest.raises(MissingError, match="absent"):
            store.get(Span(f"{url}-absent", *cut))


def test_a_folder_is_no_file(store, root):
    store.put(f"{root}/folder/file", b"x")
    assert store.stat(f"{root}/folder") is store.stat(f"{root}/absent") is None
    with pytest.raises(MissingError):
        store.get(Span(f"{root}/folder"))


def test_walk_and_stat_agree(store, root):
    files = {f"{root}/a/1": b"one", f"{root}/a/b/c/2": b"three", f"{root}/a/empty": b""}
    store.put_all([*files.items(), (f"{root}/ab", b"beside")])
    assert urls(store.walk(f"{root}/a")) == urls(store.walk(f"{root}/a/")) == sorted(files)
    for entry in [*store.walk(f"{root}/a"), *store.walk(f"{root}/a/b")]:
        assert entry[:3] == store.stat(entry.url)[:3]
        assert entry.size == len(files[entry.url])
        assert entry.modified == pytest.approx(time.time(), abs=600)
    assert urls(store.walk(f"{root}/absent")) == urls(store.walk(f"{root}/ab")) == []


def test_names_are_taken_literally(store, root):
    for number, name in enumerate(ODD_NAMES):
        url, twin = f"{root}/{number}/{name}", f"{root}/{name}/{name}"
        store.put(url, name.encode())
        store.copy(url, twin)
        assert urls(store.walk(f"{root}/{number}")) == [url]
        assert urls(store.walk(f"{root}/{name}")) == [twin]
        assert store.get(Span(twin)) == name.encode()
    store.delete_folder(root)
    assert urls(store.walk(root)) == []


def test_a_copy_replaces_its_target_and_outlives_its_source(store, root):
    source, target = f"{root}/source", f"{root}/deep/target"
    store.put_all([(source, b"new"), (target, b"older")])
    store.copy(source, target)
    store.put(source, b"newest")
    store.delete([source])
    with pytest.raises(MissingError):
        store.copy(source, target)
    assert store.get(Span(target)) == b"new"
    assert urls(store.walk(root)) == [target]


def test_deleting_spares_other_files(store, root):
    store.put_all((f"{root}/{name}", b"x") for name in ("a/1", "a/b/2", "ab", "c"))
    store.delete([])
    store.delete([f"{root}/c", f"{root}/absent"])
    store.delete_folder(f"{root}/a")
    store.delete_folder(f"{root}/absent")
    assert urls(store.walk(root)) == [f"{root}/ab"]


def test_only_the_version_named_is_deleted(store, root):
    url = f"{root}/file"
    store.put(url, b"old")
    old = store.stat(url)
    store.put(url, b"newer")
    store.delete_version(old)
    assert store.get(Span(url)) == b"newer"
    new = store.stat(url)
    store.delete_version(new)
    store.delete_version(new)
    assert store.stat(url) is None


def test_many_files_are_written_and_read_in_order(store, root):
    random = Random(1)
    files = {f"{root}/{n}": random.randbytes(random.randrange(3000)) for n in range(70)}
    threads = set()

    def produce():
        for file in files.items():
            threads.add(threading.current_thread())
            yield file

    store.put_all(produce())
    assert threads == {threading.current_thread()}
    reading = store.get_all(Span(url) for url in [*files, f"{root}/absent"])
    assert [next(reading) for _ in files] == list(files.values())
    with pytest.raises(MissingError):
        next(reading)


def test_an_error_of_the_producer_passes_through_put_all(store, root):
    def produce():
        yield f"{root}/first", b"x"
        raise FileNotFoundError("the user's own")

    with pytest.raises(FileNotFoundError, match="the user's own"):
        store.put_all(produce())
