"""The default size of the prefix cache."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from masking import Local
from masking.engine import memory
from tests.decoding.models import shared


@pytest.mark.parametrize(
    ("files", "total"),
    [
        ({}, 2**34),
        ({"memory.max": "max\n"}, 2**34),
        ({"memory.max": f"{2**31}\n"}, 2**31),
        ({"memory/memory.limit_in_bytes": f"{2**30}\n"}, 2**30),
        ({"memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}, 2**34),
    ],
)
def test_it_is_a_quarter_of_what_the_weights_leave(files, total, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "Path", lambda _, name: Path(tmp_path, name))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**34))
    quarter = (total - shared().get_memory_footprint()) // 4
    assert f" of {quarter:,} bytes" in repr(Local(shared()))
