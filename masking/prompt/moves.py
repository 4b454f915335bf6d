"""Says what a template has no place for, and where that goes instead."""

from collections.abc import Iterator

from masking.formats.probe import ANSWER, CALL, NEXT_USER, SYSTEM, USER, Probe, exchange
from masking.formats.roles import Message


def moves(probe: Probe) -> Iterator[str]:
    """A sentence for each part of an ordinary history that isn't written as it is given."""
    work, turn = probe.template.workarounds, exchange(CALL)
    roles = work.roles

    def refuses(*messages: Message) -> bool:
        return not probe.prompt(messages, {})

    late = roles.system_as_user == "late" or refuses(USER, ANSWER, SYSTEM, NEXT_USER)
    sentences = {
        "System messages become the user's.": roles.system_as_user == "all",
        "System messages at the start are joined.": refuses(SYSTEM, SYSTEM, USER),
        "A later system message becomes the user's.": late,
        "A system message at the end becomes the user's.": (
            roles.system_as_user == "last" and not late
        ),
        "The system text goes into the latest user message.": work.system_needs_user,
        "An empty user message is added where the template needs one first.": (
            roles.needs_user or roles.user_before or refuses(SYSTEM, *turn)
        ),
        "Messages of one role in a row are joined.": roles.alternate or refuses(USER, NEXT_USER),
        "A speaker's name goes before the text.": work.unnamed,
        "Text beside a call gets a message of its own.": work.text_apart,
        "Text beside a call is put in before the call.": work.text_before,
        "A thought beside a call's text joins that text.": work.thought_in_text,
        "A think tag that an answer only quotes is spelled as text.": work.cuts_at_think_tags,
        "Each past call gets a turn of its own.": work.one_call,
        "Call ids are rewritten in the template's shape.": work.ids != "given",
        "A result's JSON is put in without the template's quotes.": work.quotes_results,
        "Results become user messages.": work.results_as_user,
    }
    return (sentence for sentence, applies in sentences.items() if applies)
