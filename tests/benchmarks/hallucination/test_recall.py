from benchmarks.hallucination.recall import catalog, recall
from masking import ToolMask
from tests.support import tokenizer


def entry(name, request):
    question = {"question": [[{"role": "user", "content": request}]], "function": [{"name": name}]}
    return question, {"ground_truth": [{name: {}}]}


def test_recall_counts_the_answers_tool_among_the_first_k():
    entries = [entry(f"tool_{number}", "Any tool") for number in range(12)]
    entries.append(entry("tool_11", "Number 11"))
    mask = ToolMask(tokenizer("bytes"), catalog(entries))
    assert [(r.count, r.total) for r in recall(mask, entries)] == [(2, 13), (6, 13), (11, 13)]
