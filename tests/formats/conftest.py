import pytest


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    """An empty place for files, of each kind."""
    return (
        f"{tmp_path}/files" if request.param == "folder" else request.getfixturevalue("aws_bucket")
    )
