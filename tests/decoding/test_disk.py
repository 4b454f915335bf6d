"""`cache_dir`: a new `Local` or `LlamaCpp` stands for a new process."""

import os
import pickle
import resource
import shutil
import time

import pytest
import torch

from masking import Conversation, LlamaCpp, Local, MaskingError, ToolMask
from masking.engine import disk
from tests.decoding.models import KINDS, MASK, TOKENIZER, ask, build, shared, words
from tests.decoding.talk import (
    CALLS,
    NAMES,
    SMALL,
    WHOLE,
    cached,
    cold,
    numbers,
    reopened,
    say,
    started,
    step,
)
from tests.support import tiny_model


def gguf(kind, **keywords):
    pytest.importorskip("llama_cpp")
    from tests.llamacpp.files import file_of

    return LlamaCpp(file_of(kind), window=2048, **keywords)


def local(kind, **keywords):
    return Local(shared(kind), **keywords)


backends = pytest.mark.parametrize("start", [local, gguf])


@backends
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_process_reads_the_tools_from_disk_and_gives_the_same_turn(start, kind, tmp_path):
    options = {"max_new_tokens": 4, "logprobs": True, "top_logprobs": 3}
    MASK.generate(start(kind, cache_dir=tmp_path), ask("Hello"), "none", **options)
    warm, cold = (
        MASK.generate(start(kind, cache_dir=folder), ask("Scroll up"), "none", **options)
        for folder in (tmp_path, None)
    )
    assert warm == cold and numbers(warm) == pytest.approx(numbers(cold), abs=0.03)
    assert warm.usage.prompt_tokens - warm.usage.cached_tokens < 40
    (file,) = tmp_path.iterdir()
    assert file.stat().st_mode & 0o777 == 0o600


@backends
def test_under_focus_each_head_is_kept_and_never_a_spliced_history(start, tmp_path):
    tools = [{"name": name, "description": words(name, 300)} for name in NAMES]
    mask = ToolMask(TOKENIZER, tools, focus=True)
    conversation = Conversation(start("full", cache_dir=tmp_path), mask)
    request = say(conversation, "Go.")
    step(conversation, CALLS[0], words(0, 400))
    step(conversation)
    before = conversation.fork()
    assert step(conversation, CALLS[1]).usage.spliced
    warm = step(reopened(before, start("full", cache_dir=tmp_path), mask), CALLS[1])
    head = len(Conversation(shared(), ToolMask(TOKENIZER, tools[1:2])).ids)
    assert head <= warm.usage.cached_tokens <= head + request and not warm.usage.spliced
    expected = cold(before, start("full"), CALLS[1], mask)
    assert numbers(warm) == pytest.approx(numbers(expected), abs=0.03)


@backends
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
        lambda data: data.replace(b'"ids"', b'"idz"'),
        lambda data: pickle.dumps(data),
    ],
    ids=["empty", "half", "one bit", "header", "pickle"],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(start, damage, tmp_path):
    cached(start("full", cache_dir=tmp_path))
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [cached(start("full", cache_dir=tmp_path)) for _ in range(2)] == [0, WHOLE]


def test_other_weights_settings_or_salts_are_a_miss(tmp_path):
    def hit(model, **options):
        return cached(Local(model, cache_dir=tmp_path), **options) > 0

    tuned, scaled = build(), build()
    with torch.no_grad():
        tuned.model.embed_tokens.weight[77, 3] += 1e-3
    scaled.model.layers[0].self_attn.scaling *= 2
    assert [hit(build()), hit(build())] == [False, True]
    assert not any(map(hit, [tuned, scaled, build(rms_norm_eps=0.1), build().bfloat16()]))
    assert [hit(build(), cache_salt=salt) for salt in "aab"] == [False, True, False]


def test_a_gguf_that_was_replaced_is_a_miss(tmp_path):
    pytest.importorskip("llama_cpp")
    from tests.llamacpp.files import file_of

    hits = []
    for seed in (0, None, 1):
        if seed is not None:
            os.replace(shutil.copy2(file_of(seed=seed), tmp_path / "new"), tmp_path / "a.gguf")
        hits.append(cached(LlamaCpp(tmp_path / "a.gguf", cache_dir=tmp_path)))
    assert hits == [0, WHOLE, 0]


def test_the_least_recently_used_file_goes_first_and_others_files_stay(tmp_path):
    cached(local("full", cache_dir=tmp_path), 1)
    limit = 2.5 * next(tmp_path.iterdir()).stat().st_size
    for name in ("model.safetensors", "dead.prefix.partial", "busy.prefix.partial"):
        (tmp_path / name).write_text("x")
        os.utime(tmp_path / name, None if "busy" in name else (0, 0))
    hits = []
    for seed in (2, 1, 3, 1, 2):
        time.sleep(0.02)  # A file's time is coarse.
        model = local("full", cache_dir=tmp_path, cache_dir_bytes=limit)
        hits.append(cached(model, seed) > 0)
    assert hits == [False, True, False, True, False]
    assert len(list(tmp_path.iterdir())) == 4 and not (tmp_path / "dead.prefix.partial").exists()


def test_what_a_killed_writer_left_is_private_counted_and_then_cleared(tmp_path, monkeypatch):
    def killed(tensors, file, metadata):
        """As safetensors does it, under a name of its own."""
        (file.parent / ".tmp1234").write_bytes(b"x" * size)
        left.append(shutil.copytree(file.parent, tmp_path / f"left{len(left)}"))
        left.append(file.parent)
        raise OSError("Killed")

    folder, left = tmp_path / "cache", []
    cached(local("full", cache_dir=folder), 1)
    size = next(folder.iterdir()).stat().st_size
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Killed"):
        patch.setattr(disk, "save_file", killed)
        cached(local("full", cache_dir=folder), 2)
    remains = left[0].rename(left[1])
    assert remains.stat().st_mode & 0o077 == 0
    cached(local("full", cache_dir=folder, cache_dir_bytes=2.5 * size), 2)
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 2.5 * size and remains.exists()
    for path in (remains, *remains.iterdir()):
        os.utime(path, (0, 0))
    local("full", cache_dir=folder)
    assert not remains.exists()


def test_a_request_opens_only_the_files_that_are_new_or_that_it_uses(tmp_path, monkeypatch):
    ours, theirs = (local("full", cache_dir=tmp_path, cache_bytes=0) for _ in range(2))
    for seed in range(1, 5):
        cached(ours, seed)
    cached(theirs, 5)
    opened, safe_open = [], disk.safe_open
    monkeypatch.setattr(disk, "safe_open", lambda *args: opened.append(args[0]) or safe_open(*args))
    assert cached(ours, 5) == cached(ours, 2) == WHOLE
    assert len(set(opened)) == 2


def test_a_growing_conversation_is_written_only_now_and_then(tmp_path):
    conversation = started(local("full", cache_dir=tmp_path), SMALL)
    while len(conversation.ids) < 2000:
        conversation.add_user(words(len(conversation.ids), 80))
        step(conversation)
    assert 4 <= len(list(tmp_path.iterdir())) <= 6 < len(conversation.stats.steps) / 2
    again = reopened(conversation, local("full", cache_dir=tmp_path, cache_bytes=0), SMALL)
    assert step(again).usage.cached_tokens >= 1500


def test_a_write_that_fails_or_is_too_large_warns_and_leaves_nothing(tmp_path):
    with pytest.warns(UserWarning, match="limit of 1,000 bytes"):
        cached(local("full", cache_dir=tmp_path, cache_dir_bytes=1000))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, usual[1]))
        try:
            cached(local("full", cache_dir=tmp_path))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.iterdir())


def test_a_pickle_keeps_its_folder(tmp_path):
    model = Local(tiny_model(TOKENIZER), cache_dir=tmp_path / "new" / "folder")
    twin = pickle.loads(pickle.dumps(model))
    assert [cached(one) for one in (model, twin)] == [0, WHOLE]


def test_a_folder_that_cant_be_used_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", "", True):
        with pytest.raises(MaskingError, match="folder"):
            local("full", cache_dir=folder)
