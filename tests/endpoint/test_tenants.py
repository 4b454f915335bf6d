"""Each key is a tenant, with a cache and remembered turns of its own."""

import json

import pytest

from masking import MaskingError
from masking.endpoint.server import listen
from tests.endpoint.support import JSON, error_of, serving, user

ANN, BOB = {"authorization": "Bearer ann"}, {"authorization": "Bearer bob"}
GUESS = [user("Pick a code."), {"role": "assistant", "content": "Done."}, user("Which?")]


@pytest.fixture(scope="module", params=[None, "ann, bob"], ids=["keyless", "two keys"])
def api(request):
    with serving(key=request.param) as endpoint:
        endpoint.http.headers.pop("authorization", None)
        yield endpoint


def ask(api, headers, messages, **fields):
    body = json.dumps({"messages": messages, **fields})
    return api.http.post(f"{api.url}/chat/completions", content=body, headers=JSON | headers)


def test_a_thought_comes_back_only_to_its_own_tenant(api):
    def recalls(headers):
        assert ask(api, headers, GUESS, reasoning_effort="high", max_tokens=1).is_success
        return "4711" in api.prompt

    api.says = "<think>\nI pick 4711.\n</think>\n\nDone."
    ask(api, ANN, GUESS[:1], reasoning_effort="high")
    assert not recalls(BOB) and not recalls({"x-api-key": "bob"})
    assert recalls(ANN) and recalls({"x-api-key": "ann"})


@pytest.mark.parametrize("salt", [None, "ann", "same"])
def test_no_salt_reaches_another_tenants_cache(api, salt):
    def cached(headers, salt):
        usage = ask(api, headers, [user(question)], cache_salt=salt, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / (usage["prompt_tokens"] - 1)

    question = f"Is {salt} the word? " * 20
    cached(ANN, None), cached(ANN, salt)
    assert cached(BOB, salt) < 0.5 and cached(ANN, "other" + str(salt)) == 0
    assert cached(BOB, salt) == cached(ANN, salt) == 1


def test_each_of_several_keys_opens_and_nothing_else_does():
    with serving(key="ann,bob") as api:
        assert ask(api, {"authorization": "Bearer other", "x-api-key": "bob"}, GUESS).is_success
        for wrong in ("ann,bob", "an", ""):
            error_of(ask(api, {"x-api-key": wrong}, GUESS), 401)


@pytest.mark.parametrize("keys", [",", "ann,", "ann, ,bob"])
def test_an_empty_key_is_refused(keys):
    with pytest.raises(MaskingError, match="none may be empty"):
        listen("127.0.0.1", 0, keys)
