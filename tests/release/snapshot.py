"""What a user can see of a loaded conversation. Earlier releases recorded it with this code."""

import json
from dataclasses import asdict


def life(conversation, marks):
    """The conversation as loaded, its forks, and how it goes on until the model is needed."""
    seen = {"loaded": _look(conversation), "key": conversation.key, "room": conversation.room}
    seen["forks"] = {mark: _look(conversation.fork(mark)) for mark in marks}
    for call in conversation.pending:
        conversation.observe(call, {"ok": True, "note": "A long note. " * 15})
    conversation.add_user("And then?")
    if conversation.workspace:
        conversation.compact(keep=0)
    seen["continued"] = _look(conversation)
    return json.loads(json.dumps(seen))


def _look(conversation):
    stats = conversation.stats
    return {
        "ids": conversation.ids,
        "messages": conversation.messages,
        "pending": [asdict(call) for call in conversation.pending],
        "state": conversation.state,
        "steps": [[step.computed, step.reused, step.written] for step in stats.steps],
        "compactions": [asdict(compaction) for compaction in stats.compactions],
    }
