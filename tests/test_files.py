import pytest

from rlft.files import published, read_json, write_json


@pytest.mark.parametrize("make", ["touch", "mkdir"])
def test_a_failed_write_leaves_what_was_there(make, tmp_path):
    write_json(path := tmp_path / "record.json", {"step": 1})
    with pytest.raises(OSError, match="full"), published(path) as draft:
        getattr(draft, make)()
        raise OSError("the disk is full")
    assert list(tmp_path.iterdir()) == [path] and read_json(path) == {"step": 1}
