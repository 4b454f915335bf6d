import json
import os
import shutil
import signal
import warnings
from hashlib import sha256
from pathlib import Path

import pytest
from pydantic import RootModel

from masking import Choice, Conversation, Local, MaskingError, Policy, ToolMask, Workspace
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
    snapshot,
)
from tests.prompt.templates import calls, says
from tests.support import TOOLS, tiny_model

FIXTURES = Path(__file__).parent / "fixtures"


def load(path, *turns, mask=None, **options):
    """The saved conversation, with a new model that writes these turns."""
    mask = mask or plain_mask()
    return Conversation.load(path, following(*turns or [OPEN], mask=mask), mask, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def simple(path):
    conversation = scripted(OPEN, "Done.")
    act(conversation, "café")
    conversation.save(path)
    return conversation


def test_a_loaded_conversation_goes_on_exactly_as_the_saved_one(path, tmp_path):
    narrow = {"shell_run": {"command": {"maxLength": 9}}}
    work = Policy(
        {"work": Choice.auto(deny="shell_kill", max_calls=2, narrow=narrow), "report": "none"},
        on_error={"work": "report"},
    )
    turns = "On it.", SCROLL, SCROLL, f"{OPEN}\n{RUN}", "Failed."
    original = scripted(
        *turns,
        system="Be brief.",
        policy=Policy.reply_first(work),
        workspace=Workspace(tmp_path / "files", limit=500, recite_every=2),
        variation=3,
        variation_templates=["a {{ result }}", "b {{ result }}"],
        window=9000,
    )
    original.workspace.file_write("todo.md", "- look")
    act(original), act(original, "x" * 400), act(original, "y" * 900)
    original.mark("here")
    original.compact()
    original.observe(original.step().calls[1], OSError("no"))
    original.save(path)
    loaded = load(path, *turns, mask=mask_for(original.workspace))
    assert snapshot(loaded) == snapshot(original)
    assert (loaded.key, loaded.room) == (original.key, original.room)
    loaded.save(again := tmp_path / "again.json")
    assert again.read_text() == path.read_text() and "maxLength" in path.read_text()
    for conversation in original, loaded:
        conversation.observe(conversation.pending[0], "z" * 600)
        act(conversation)
        conversation.compact(keep=0)
    assert snapshot(loaded)[:4] == snapshot(original)[:4] and loaded.state == "report"
    assert loaded.fork("here").ids == original.fork("here").ids


def test_the_version_1_fixture_opens(granite, tmp_path):
    """Never regenerate the fixture: it stands for the files that users already have."""
    tools = json.loads((FIXTURES / "tools.json").read_text())
    mask = ToolMask(granite, [*tools, *Workspace(FIXTURES / "files").tools])
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    conversation = Conversation.load(tmp_path / "version-1.json", tiny_model(granite), mask)
    assert granite.decode(conversation.ids).count("<tool_response>\nError: OSError: offline") == 1
    assert (conversation.state, conversation.key) == ("recover", "fixture")
    assert (len(conversation.stats.steps), len(conversation.stats.compactions)) == (3, 1)
    assert [made.name for made in conversation.pending] == ["browser_open"]
    conversation.observe(conversation.pending[0], "Opened.")
    reference, *rest = results(conversation)
    assert rest == ["Error: OSError: offline", "Opened.", "a.txt"]
    (stored,) = conversation.workspace.files()
    assert stored in reference and conversation.workspace.file_read(stored, 0, 12) == "A long page."
    assert conversation.state == "report"
    assert not conversation.step(max_new_tokens=3).calls


def test_every_file_is_written_as_version_3(path, simple):
    assert json.loads(path.read_text())["version"] == 3


def test_a_given_history_is_compacted_after_a_load_with_the_tools_in_another_order(path):
    history = [says("user", "Go"), calls({"url": "a"}), says("tool", "word " * 99)]
    original = scripted("Hi", messages=history, workspace=path.parent / "files")
    original.save(path)
    tools = [*original.workspace.tools, *TOOLS]
    loaded = load(path, mask=ToolMask(support.tokenizer("bytes"), tools))
    assert loaded.compact(keep=0).swapped == original.compact(keep=0).swapped == 1
    assert loaded.ids == original.ids


def test_the_guard_holds_for_every_step_and_is_saved(path):
    original = scripted(RUN, policy=Choice.specified("browser_*", max_calls=1), max_masked_mass=0.5)
    original.save(path)
    for conversation in load(path, RUN), original.fork(), original:
        assert [made.reason for made in conversation.step().rejected] == ["substitution"]
    assert original.step(Choice.specified("browser_close", max_calls=1), max_masked_mass=None).calls


def test_a_policys_function_has_to_be_given_again(path):
    original = scripted(OPEN, policy=lambda _: "required")
    original.save(path)
    with pytest.raises(MaskingError, match="Pass policy="):
        load(path).step()
    assert load(path).step("auto").calls
    assert load(path, policy=lambda _: "required").step().calls


def test_another_policy_must_have_the_saved_state(path, simple):
    assert load(path, policy=Policy({"rest": "none"})).state == "rest"
    scripted(OPEN, policy=Policy.reply_first()).save(path)
    with pytest.raises(MaskingError, match="state 'reply, then work'"):
        load(path, policy=Policy({"work": "none"}))


def test_a_workspace_beside_the_file_moves_with_it(tmp_path):
    original = scripted(OPEN, workspace=Workspace(tmp_path / "a" / "files", limit=123))
    original.save(tmp_path / "a" / "run.json")
    shutil.move(tmp_path / "a", tmp_path / "b")
    path, mask = tmp_path / "b" / "run.json", mask_for(tmp_path / "b" / "files")
    assert load(path, mask=mask).workspace.root == tmp_path / "b" / "files"
    shutil.move(tmp_path / "b" / "files", tmp_path / "c")
    with pytest.raises(MaskingError, match="Pass workspace="):
        load(path, mask=mask)
    assert load(path, mask=mask, workspace=tmp_path / "c").workspace.limit == 123


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_reformatted_still_opens(path, simple, encoding):
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert snapshot(load(path)) == snapshot(simple)


def resealed(data, **changes):
    body = json.loads(data) | changes
    del body["sha256"]
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return json.dumps({**body, "sha256": sha256(text.encode()).hexdigest()}).encode()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "isn't whole JSON"),
        (lambda data: data[: len(data) // 2], "isn't whole JSON"),
        (lambda data: b"\x80\x04\x95", "isn't whole JSON"),
        (lambda data: b"[" * 100_000, "isn't whole JSON"),
        (lambda data: b"[]", "not a saved conversation"),
        (lambda data: data.replace(b'"ids": [', b'"ids": [1'), "checksum"),
        (lambda data: resealed(data, version=4), "version 4.*Upgrade"),
        (lambda data: resealed(data, ids="none"), "at /ids"),
        (lambda data: resealed(data, ids=[1]), "don't agree"),
        (lambda data: resealed(data, parts=[]), "don't agree"),
    ],
)
def test_a_damaged_file_is_refused(path, simple, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(MaskingError, match=f"run.json.*{message}"):
        load(path)


def test_a_bad_path_is_a_clear_error(tmp_path, simple):
    with pytest.raises(MaskingError, match="Can't read"):
        load(tmp_path / "nothing.json")
    with pytest.raises(MaskingError, match="Can't save"):
        simple.save(tmp_path)
    with pytest.raises(MaskingError, match="file's path"):
        simple.save(None)
    with pytest.raises(MaskingError, match="file's path"):
        simple.save("a\0b")
    with pytest.raises(MaskingError, match="model comes first"):
        Conversation.load(tmp_path / "run.json", plain_mask(), following(OPEN))


@pytest.mark.parametrize("focus", [False, True])
@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (TOOLS[1:], "'browser_open' is missing"),
        ([*TOOLS, support.tool("new")], "'new' is new"),
        ([support.tool("browser_open"), *TOOLS[1:]], "'browser_open' has changed"),
        ([*TOOLS, *(support.tool(f"new_{n}") for n in range(12))], "is new and 2 more"),
    ],
)
def test_with_another_catalog_it_warns_and_goes_on_as_after_use(path, tools, message, focus):
    tokenizer = support.tokenizer("bytes")
    original = scripted(OPEN, mask=ToolMask(tokenizer, TOOLS, focus=focus))
    original.mark("asked")
    original.step()
    original.save(path)
    history = original.ids[json.loads(path.read_text())["parts"][0]["end"] :]
    mask = ToolMask(tokenizer, tools, focus=focus)
    with pytest.warns(UserWarning, match=f"run.json was saved with other tools: .*{message}") as w:
        loaded = load(path, mask=mask)
    assert w[0].filename == __file__
    original.use(mask)
    assert snapshot(loaded) == snapshot(original) and loaded.ids[-len(history) :] == history
    assert loaded.fork("asked").ids == original.fork("asked").ids
    loaded.observe(loaded.pending[0], "Opened.")
    loaded.save(path)
    with warnings.catch_warnings(action="error"):
        assert load(path, mask=mask).ids == loaded.ids


def test_a_policy_that_needs_a_missing_tool_has_to_be_replaced(path):
    original = scripted(OPEN, policy=Choice.specified("browser_open"))
    original.save(path)
    mask = ToolMask(support.tokenizer("bytes"), TOOLS[1:])
    with pytest.warns(UserWarning, match="'browser_open' is missing"):
        with pytest.raises(MaskingError, match=r"policy's state 'work'.*'browser_open'"):
            load(path, mask=mask)
        assert load(path, mask=mask, policy="auto").messages == original.messages


def test_another_tokenizer_is_refused(path, simple):
    with pytest.raises(MaskingError, match="another tokenizer"):
        Conversation.load(path, following(OPEN), plain_mask("sentencepiece"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_killed_during_save_leaves_the_previous_file(path, simple):
    before = snapshot(simple)
    simple.add_user("More.")
    if (child := os.fork()) == 0:
        try:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            simple.save(path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert snapshot(load(path)) == before


def test_saving_again_keeps_the_files_permissions_and_leaves_nothing_behind(path, simple):
    path.chmod(0o600)
    simple.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(path.parent) == [path.name]


def test_an_answers_schema_is_saved_and_a_pydantic_model_is_asked_for(path):
    conversation = scripted("7", policy=Choice.none(answer={"type": "integer"}))
    conversation.save(path)
    assert load(path, "7").step().answer == 7
    scripted("7", policy=Choice.none(answer=RootModel[int])).save(path)
    with pytest.raises(MaskingError, match=r"pydantic model.*policy="):
        load(path, "7").step()


@pytest.mark.parametrize("where", ["conversation", "step"])
def test_a_salted_conversation_shares_no_cache_after_load_unless_it_gets_its_salt(path, where):
    local, salt = Local(following("Hello.")), {"cache_salt": "tenant-1"}
    Conversation(local, plain_mask(), messages=support.ASK).step()
    own = salt if where == "conversation" else {}
    original = Conversation(local, plain_mask(), messages=support.ASK, **own)
    assert original.step(cache_salt=None if own else "tenant-1").usage.cached_tokens == 0
    original.save(path)
    Conversation.load(path, local, plain_mask()).save(path)
    assert "tenant-1" not in path.read_text()
    assert Conversation.load(path, local, plain_mask()).step().usage.cached_tokens == 0
    assert Conversation.load(path, local, plain_mask(), **salt).step().usage.cached_tokens > 0
