"""A folder of chat templates, and a tokenizer for each that has its markers but not its words."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

_MARKER = re.compile(r"<[|｜][^\s<>]+>|<[\w/]+\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_\w+>")
_USUAL = {"bos_token": "<s>", "eos_token": "</s>"}


@dataclass(frozen=True)
class Entry:
    """A template, with the added tokens of its model's tokenizer."""

    name: str
    model: str
    source: str
    special: list[str]
    added: list[str]
    variables: dict[str, str]

    def tokenizer(self, words: str) -> PreTrainedTokenizerBase:
        """A stand-in, over the JSON of a tokenizer without added tokens."""
        backend = Tokenizer.from_str(words)
        backend.add_special_tokens([AddedToken(text, normalized=False) for text in self.special])
        backend.add_tokens([AddedToken(text, normalized=False) for text in self.added])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self.source, **self.variables
        )


def read_folder(folder: Path) -> list[Entry]:
    """Each `*.jinja` file in or under `folder`.

    Its tokens are those that `folder/index.json` gives for it. Without an entry there, they are
    the markers in its source that look like special tokens, such as `<|end|>` and `[INST]`.
    """
    index = folder / "index.json"
    listed = json.loads(index.read_bytes())["templates"] if index.exists() else []
    known = {record["file"]: record for record in listed}
    entries = []
    for path in sorted(folder.rglob("*.jinja"), key=lambda path: path.name.lower()):
        source, record = path.read_text(encoding="utf-8-sig"), known.get(path.name, {})
        guess = {"special": sorted({*_MARKER.findall(source)}), "added": []}
        tokens, model = record.get("tokens", guess), record.get("model", path.stem)
        variables = record.get("variables", _USUAL)
        entries.append(
            Entry(path.stem, model, source, tokens["special"], tokens["added"], variables)
        )
    return entries


def words_of(tokenizer: PreTrainedTokenizerBase) -> str:
    """The JSON of a tokenizer, less its added tokens."""
    settings = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in settings["added_tokens"]:
        settings["model"]["vocab"].pop(token["content"], None)
    return json.dumps(settings | {"added_tokens": [], "post_processor": None})
