"""Every Python example of the README and the docs runs on a tiny model, and every link resolves.

A page's examples run in order, and start with the names that the guide says they assume. What a
real model says is checked by test_readme.py and test_recipes.py. The examples for agent frameworks
need those installed, so endpoint/test_clients.py runs them on request.
"""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import masking
from tests import support
from tests.drive import hurried_model
from tests.endpoint.support import serving
from tests.serving.fake import FakeServer

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FRAMEWORKS = re.compile(
    r"^from (pydantic_ai|langchain|smolagents|agents|inspect_ai)\b", re.MULTILINE
)
VLLM, SERVE, GGUF = "http://localhost:8000", "http://127.0.0.1:8000/v1", "granite-q8.gguf"


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def examples(page):
    """Each Python block, padded so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if not FRAMEWORKS.search(block[1]):
            yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


@pytest.fixture(scope="module")
def readme(granite):
    """The names of the README's first example. Tiny models stand in for all that are loaded."""
    model, names = hurried_model(granite), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: model)
        patch.setattr("transformers.pipeline", lambda *_: lambda *_, **__: torch.rand(1, 3, 8))
        exec(next(examples(ROOT / "README.md")), names)
        yield {name: names[name] for name in ("model", "tools", "mask", "messages")}


@pytest.fixture
def assumed(readme, granite, monkeypatch, tmp_path):
    """The names that a page starts with, in a folder with the files that the pages read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for file, tool in (("github.json", "list_issues"), ("notion.json", "search")):
        (tmp_path / file).write_text(json.dumps([support.tool(tool)]))
    public = {name: getattr(masking, name) for name in masking.__all__}
    return {**public, **readme, "tokenizer": granite}


@pytest.fixture
def with_own_servers(granite, monkeypatch):
    """Gives an example with each address replaced by that of a server that this test starts."""
    monkeypatch.delenv("MASKING_API_KEY", raising=False)
    monkeypatch.setattr("tests.serving.fake.MODEL", support.GRANITE)
    with ExitStack() as servers:

        def replace(code):
            if VLLM in code:
                fake = FakeServer(granite, support.call("browser_open", {"url": "example.com"}))
                code = code.replace(VLLM, servers.enter_context(fake).url)
            if SERVE in code:
                code = code.replace(SERVE, servers.enter_context(serving()).url)
            assert ":8000" not in code
            return code

        yield replace


def run(page, code, names):
    exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=name_of)
def test_the_examples_run(page, assumed, with_own_servers):
    for code in examples(page):
        if GGUF not in code:
            run(page, with_own_servers(code), assumed)


def test_the_gguf_examples_run(assumed):
    pytest.importorskip("llama_cpp")
    from tests.llamacpp.files import write

    write(Path(GGUF))
    found = [(page, code) for page in PAGES for code in examples(page) if GGUF in code]
    assert found
    for page, code in found:
        run(page, code, assumed)


def prose(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def links(path):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(path))):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=name_of)
def test_the_links_resolve(path):
    broken = [
        (file, anchor)
        for file, anchor in links(path)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} <= {f for f, _ in links(readme)}


def test_the_pages_that_the_code_names_exist():
    folders = ("masking", "benchmarks", "examples", "tests")
    sources = [file.read_text("utf-8") for f in folders for file in (ROOT / f).rglob("*.py")]
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", "\n".join(sources)))
    assert named and not [page for page in named if not (ROOT / page).exists()]
