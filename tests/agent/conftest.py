import asyncio

import pytest


@pytest.fixture(params=["run", "arun"])
def run(request):
    """`Conversation.run` in each of its forms."""
    if request.param == "run":
        return lambda conversation, *args, **options: conversation.run(*args, **options)
    return lambda conversation, *args, **options: asyncio.run(conversation.arun(*args, **options))
