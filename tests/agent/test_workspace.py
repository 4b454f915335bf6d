"""The file tools, large results, compaction and recitation."""

import os
import re
from pathlib import Path

import pytest

from masking import Choice, Conversation, MaskingError, ToolMask, Workspace
from tests import support
from tests.agent.support import (
    OPEN,
    RUN,
    SCROLL,
    act,
    following,
    mask_for,
    plain_mask,
    results,
    scripted,
    text_of,
)
from tests.prompt.templates import calls, says
from tests.support import call

HEADER = "\n<|im_start|>assistant\n"
PAGE = "".join(f"line {n}: café\r\n" for n in range(30))


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "work", limit=600, preview=20, recite_every=3)


def path_in(text):
    return re.search(r"results/\w+\.\w+", text)[0]


def read_all(workspace, path):
    """Page through a file as a model would."""
    whole, start = "", 0
    while True:
        shown = workspace.file_read(path, start)
        assert len(shown) <= workspace.limit
        more = re.search(r"\n\[More follows: read on with start=(\d+)\.\]\Z", shown)
        if not more:
            return whole + shown
        whole, start = whole + shown[: more.start()], int(more[1])


def test_write_list_search_and_read(workspace):
    assert (workspace.file_list(), workspace.file_search("a")) == ("No files.", "No matches.")
    workspace.file_write("notes/b.txt", "one\nTwo (2)\nthree")
    workspace.file_write("a.txt", "é")
    (workspace.root / "picture").write_bytes(b"\xff two (")
    assert workspace.files() == ["a.txt", "notes/b.txt", "picture"]
    assert workspace.file_list("notes") == "notes/b.txt (17 bytes)"
    assert workspace.file_search("two (") == "notes/b.txt, start=4: Two (2)"
    assert workspace.file_read("notes/b.txt", start=4, length=3) == "Two"


def test_long_listings_are_cut_to_the_limit(workspace):
    workspace.file_write("a.txt", PAGE * 9)
    found = workspace.file_search("line")
    assert len(found) <= workspace.limit and found.endswith("use a narrower text or path.]")


@pytest.mark.parametrize(
    "path",
    [
        "../secret",
        "sub/../../secret",
        "{outside}/secret",
        "link",
        "up/secret",
        "loop/../link",
        "dangling",
        "../work2/a",
    ],
)
def test_no_tool_leaves_the_workspace(workspace, tmp_path, path):
    (tmp_path / "secret").write_text("password")
    for name, target in {
        "link": "../secret",
        "up": "..",
        "loop": "loop",
        "dangling": "../new",
    }.items():
        (workspace.root / name).symlink_to(target)
    path = path.format(outside=tmp_path)
    for attempt in (
        lambda: workspace.file_read(path),
        lambda: workspace.file_list(path),
        lambda: workspace.file_search("password", path),
        lambda: workspace.file_write(path, "changed"),
    ):
        with pytest.raises(MaskingError, match="outside the workspace"):
            attempt()
    assert (workspace.files(), workspace.file_search("password")) == ([], "No matches.")
    assert sorted(os.listdir(tmp_path)) == ["secret", "work"]
    assert (tmp_path / "secret").read_text() == "password"


def test_a_result_is_not_stored_through_a_link_that_leads_out(workspace, tmp_path):
    (workspace.root / "results").symlink_to(tmp_path)
    conversation = scripted(OPEN, workspace=workspace)
    with pytest.raises(MaskingError, match="outside the workspace"):
        act(conversation, PAGE * 9)
    assert os.listdir(tmp_path) == ["work"] and conversation.pending


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("file_read", ["nothing"], "no file"),
        ("file_read", ["."], "no file"),
        ("file_read", ["a\0"], "Can't find|no file"),
        ("file_read", ["a" * 5000], "too long"),
        ("file_read", ["a.txt", 9], "only 1 characters"),
        ("file_read", ["a.txt", -1], "0 or more"),
        ("file_read", ["picture"], "UTF-8"),
        ("file_search", ["a", "picture"], "UTF-8"),
        ("file_read", ["huge"], "over 100,000,000 bytes"),
        ("file_search", [""], "no text"),
        ("file_list", ["nothing"], "no file or folder"),
        ("file_write", ["", "a"], "is a folder"),
        ("file_write", ["a.txt/b", "a"], "Can't write"),
        ("file_write", ["x/../results/a.txt", "a"], "read-only"),
    ],
)
def test_a_failure_is_clear_and_does_not_say_where_the_workspace_is(
    workspace, tool, arguments, message
):
    workspace.file_write("a.txt", "a")
    (workspace.root / "picture").write_bytes(b"\xff")
    with (workspace.root / "huge").open("wb") as sparse:
        sparse.truncate(10**8 + 1)
    with pytest.raises(MaskingError, match=message) as raised:
        getattr(workspace, tool)(*arguments)
    assert str(workspace.root) not in str(raised.value)


@pytest.mark.parametrize("options", [{"limit": 5}, {"preview": 9999}, {"recite_every": 0}])
def test_bad_settings_are_refused(tmp_path, options):
    with pytest.raises(MaskingError, match=next(iter(options))):
        Workspace(tmp_path, **options)


def test_the_file_tools_must_be_in_the_catalog(workspace):
    others = [support.tool(f.__name__, {"name": {"type": "string"}}) for f in workspace.tools]
    for mask in (plain_mask(), ToolMask(support.tokenizer("bytes"), others)):
        with pytest.raises(MaskingError, match=r"workspace\.tools"):
            scripted("", mask=mask, workspace=workspace.root)


def test_a_large_result_leaves_its_start_its_path_and_its_source(workspace):
    conversation = scripted(OPEN, RUN, RUN, RUN, workspace=workspace)
    act(conversation, PAGE * 9)
    act(conversation, {"url": "https://b.example/", "text": PAGE * 9})
    conversation.observe(conversation.step().calls[0], PAGE * 9, source="ftp://c.example/")
    act(conversation, "x" * workspace.limit)
    first, second, third, fourth = results(conversation)
    assert first.startswith(PAGE[:20] + "\n[") and first.endswith("Source: https://example.com]")
    assert "Source: https://b.example/" in second and "Source: ftp://c.example/" in third
    assert fourth == "x" * workspace.limit
    assert read_all(workspace, path_in(first)) == PAGE * 9


def test_binary_data_is_kept_in_a_file(workspace):
    conversation = scripted(OPEN, workspace=workspace)
    act(conversation, b"\x89PNG\xff")
    assert (workspace.root / path_in(results(conversation)[0])).read_bytes() == b"\x89PNG\xff"


def test_ids_do_not_depend_on_where_the_workspace_is(tmp_path):
    first, second = (scripted(OPEN, workspace=tmp_path / name) for name in "ab")
    for conversation in first, second:
        act(conversation, PAGE * 20)
    assert first.ids == second.ids


@pytest.mark.parametrize("variation", [None, 1])
def test_compaction_swaps_old_results_and_every_byte_can_be_restored(workspace, variation):
    conversation = scripted(f"{OPEN}\n{RUN}", workspace=workspace, variation=variation)
    given = [f"1 {PAGE}", f"2 {PAGE * 9}", ValueError(PAGE), "short", f"5 {PAGE}", f"6 {PAGE}"]
    turns = []
    for step in range(3):
        turns.append(conversation.step())
        for made, result in zip(turns[-1].calls, given[2 * step :], strict=False):
            conversation.observe(made, result)
    before, length = results(conversation), len(conversation.ids)
    compaction = conversation.compact()
    after = results(conversation)
    assert after[2:] == before[2:]
    assert [read_all(workspace, path_in(text)) for text in after[:2]] == given[:2]
    assert "https://example.com" in after[0]
    assert conversation.stats.compactions == (compaction,)
    assert (compaction.step, compaction.swapped) == (3, 2)
    assert compaction.tokens_before == length > compaction.tokens_after == len(conversation.ids)
    assert "".join(map(chr, conversation.ids)).count("".join(map(chr, turns[0].ids))) == 3
    prompt = mask_for(workspace).prompt(conversation.messages, "auto", prefill=False)
    assert (
        support.tokenizer("bytes").decode(prompt["input_ids"][0]) == text_of(conversation) + HEADER
    )
    assert conversation.compact() is None
    assert conversation.compact(keep=0).swapped == 2


def test_compaction_reaches_into_a_given_history_and_leaves_open_calls_open(workspace):
    history = [says("user", "Go"), calls({"url": "https://a.example"}), says("tool", PAGE)]
    conversation = scripted(SCROLL, messages=history, workspace=workspace, ask=None)
    (made,) = conversation.step().calls
    assert conversation.compact().swapped == 1
    conversation.observe(made, "ok")
    assert "https://a.example" in results(conversation)[0] and PAGE not in text_of(conversation)
    assert read_all(workspace, path_in(results(conversation)[0])) == PAGE


@pytest.mark.parametrize("limit", [None, 3], ids=["run", "cut off"])
def test_a_call_id_does_not_repeat_when_compaction_brings_back_a_length(workspace, limit):
    conversation = scripted(OPEN, workspace=workspace)
    act(conversation, PAGE)
    first = act(conversation, max_new_tokens=limit)
    (earlier,) = first.calls + first.rejected
    header = support.tokenizer("bytes").encode(HEADER)
    length = int(earlier.id.split("_")[1]) - len(header)
    conversation.compact()
    probe = conversation.fork()
    probe.add_user("~")
    conversation.add_user("~" * (1 + length - len(probe.ids)))
    assert len(conversation.ids) == length
    assert conversation.step().calls[0].id != earlier.id
    with pytest.raises(MaskingError):
        conversation.observe(earlier, "late")


def test_a_fork_with_its_own_workspace_can_read_the_stored_results(workspace, tmp_path):
    conversation = scripted(OPEN, workspace=workspace)
    act(conversation, PAGE * 9)
    fork = conversation.fork(workspace=tmp_path / "other")
    assert read_all(fork.workspace, path_in(results(fork)[0])) == PAGE * 9
    assert fork.workspace.limit == workspace.limit
    assert conversation.fork("system", workspace=tmp_path / "new").workspace.files() == []


def test_the_current_todo_is_recited_every_few_steps(workspace):
    plans = [
        call("file_write", {"path": "todo.md", "content": text}) for text in ("[ ] a", "[x] a")
    ]
    turns = [SCROLL] * 3 + [plans[0]] + [SCROLL] * 3 + [plans[1]] + [SCROLL] * 2
    conversation = scripted(*turns, workspace=workspace)
    conversation.run({"browser_scroll": lambda direction: "ok"}, max_steps=10)
    spoken = [m for m in conversation.messages if m["role"] != "tool"][1:]
    recitals = {n: m["content"] for n, m in enumerate(spoken) if m["role"] == "user"}
    assert recitals == {6: "Your todo.md now reads:\n[ ] a", 10: "Your todo.md now reads:\n[x] a"}
    assert conversation.stats.computed + conversation.stats.written < len(conversation.ids) * 1.05


def test_a_todo_from_a_windows_editor_is_recited_like_any_other(workspace):
    (workspace.root / "todo.md").write_bytes("\ufeff- é\r\n- b\r\n".encode())
    conversation = scripted("Hm.", workspace=workspace)
    for _ in range(4):
        conversation.step()
    assert conversation.messages[-2]["content"].endswith(":\n- é\n- b")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_todo_that_cannot_be_read_says_why(workspace, encoding):
    (workspace.root / "todo.md").write_text("- é", encoding=encoding)
    conversation = scripted("Hm.", workspace=workspace)
    for _ in range(4):
        conversation.step()
    assert "Can't read 'todo.md': only UTF-8" in conversation.messages[-2]["content"]


def test_narrow_keeps_a_path_to_the_files_that_exist(workspace):
    def existing(conversation):
        paths = {"enum": conversation.workspace.files()}
        return Choice.specified("file_read", narrow={"file_read": {"path": paths}})

    workspace.file_write("notes.txt", "Hello")
    for path, result in (("notes.txt", "Hello"), ("nodes.txt", "is not one of ['notes.txt']")):
        wish = call("file_read", {"path": path})
        conversation = scripted(wish, workspace=workspace, policy=existing)
        conversation.run(max_steps=1)
        assert results(conversation)[0].endswith(result)


def test_a_result_with_a_character_that_has_no_token_can_be_compacted(workspace):
    tokenizer = support.tokenizer("smol")
    conversation = Conversation(
        support.tiny_model(tokenizer),
        ToolMask(tokenizer, workspace.tools),
        messages=[says("user", "Go"), calls({}), says("tool", "a line\x04 " * 50)],
        workspace=workspace,
    )
    assert conversation.compact(keep=0).swapped == 1
    assert workspace.file_read(path_in(results(conversation)[0])) == "a line\x04 " * 50


def test_what_a_killed_write_leaves_is_no_file_of_the_workspace(workspace, monkeypatch):
    monkeypatch.setattr(os, "replace", os.link)  # These two leave what a kill would.
    monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)
    workspace.file_write("notes.md", "draft")
    assert len(os.listdir(workspace.root)) == 2
    assert workspace.files() == ["notes.md"]
    assert workspace.file_search("draft") == "notes.md, start=0: draft"


def test_a_path_of_very_many_folders_is_refused_and_leaves_none(workspace):
    with pytest.raises(MaskingError, match="folders deep"):
        workspace.file_write("a/" * 1400 + "f", "x")
    assert os.listdir(workspace.root) == []


def recited(conversation):
    conversation.add_user("Go on.")
    conversation.step()
    return [m["content"] for m in conversation.messages if "todo.md now" in m["content"]][-1]


def test_each_fork_has_its_own_plan_and_shares_the_other_files(tmp_path):
    workspace = Workspace(tmp_path / "files", recite_every=1)
    workspace.file_write("todo.md", "Book.")
    parent = scripted("Yes.", workspace=workspace)
    parent.step()
    fork, fresh = parent.fork(), parent.fork("system")
    assert fork.workspace.file_read("todo.md") == "Book." and fresh.workspace.files() == []
    fork.workspace.file_write("./todo.md", "Cancel.")
    fork.workspace.file_write("notes.md", "Shared.")
    assert recited(parent).endswith("Book.") and recited(fork).endswith("Cancel.")
    assert workspace.files() == fork.workspace.files() == ["notes.md", "todo.md"]
    assert workspace.file_search("Cancel") == fork.workspace.file_search("Book") == "No matches."
    with pytest.raises(MaskingError, match="outside"):
        workspace.file_list(".plans")

    fork.save(tmp_path / "fork.json")
    model, mask = following("Yes."), mask_for(workspace)
    loaded = [
        Conversation.load(tmp_path / "fork.json", model, mask, workspace=w)
        for w in (None, workspace)
    ]
    for heir in *loaded, fork.fork(), fork.fork(workspace=tmp_path / "other"):
        assert heir.workspace.file_read("todo.md") == "Cancel."


def test_a_fork_writes_its_own_plan_even_if_run_gets_its_parents_file_tools(workspace):
    fork = scripted(
        call("file_write", {"path": "todo.md", "content": "Mine."}), workspace=workspace
    ).fork()
    fork.run(workspace.tools, max_steps=1)
    assert (workspace.files(), fork.workspace.file_read("todo.md")) == ([], "Mine.")


def test_what_is_written_is_for_its_owner_alone(tmp_path):
    usual = os.umask(0o022)
    try:
        conversation = scripted(OPEN, workspace=tmp_path / "a" / "files")
        conversation.workspace.file_write("b/c/notes.md", "Private.")
        conversation.workspace.file_write("todo.md", "Private.")
        conversation.step()
        conversation.save(tmp_path / "d" / "e" / "run.json")
        conversation.run({"browser_open": lambda url: PAGE * 9}, max_steps=0)
        conversation.fork().fork(workspace=tmp_path / "copy")
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_read_only_file_stays_as_it_is(workspace, tmp_path):
    conversation = scripted(OPEN, workspace=workspace)
    (signed := workspace.root / "signed.txt").write_text("Signed.")
    signed.chmod(0o444)
    for one in workspace, conversation.fork(workspace=tmp_path / "copy").workspace:
        with pytest.raises(MaskingError, match="read-only"):
            one.file_write("signed.txt", "Changed.")
    with pytest.raises(MaskingError, match="read-only"):
        conversation.save(signed)
    assert signed.read_text() == "Signed."
