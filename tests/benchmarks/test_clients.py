"""The benchmarks of many clients, with scripted servers and clocks."""

import sys
from threading import Barrier

import pytest

from benchmarks.agent import clients, prose
from benchmarks.agent.arms import Reply
from benchmarks.agent.hosts import hosting
from benchmarks.agent.measure import SERVER, WARM_UP
from benchmarks.agent.workload import Step, Task
from masking import MaskingError

TOOL = WARM_UP.catalog[0]
CALL = {"name": TOOL["name"], "arguments": {}}


def test_agents_ask_at_once_and_each_server_is_charged_for_its_own_rounds():
    def server(seconds, call):
        def ask(messages, step):
            if step in steps:
                together.wait(60)
                spent.append(seconds)
            return Reply(call, len(messages), 1)

        return ask, lambda: sum(spent)

    together, spent, steps = Barrier(3), [], [Step(str(n), [TOOL], CALL, "ok") for n in range(2)]
    arms = {clients.OURS: server(1, CALL), SERVER: server(4, None)}
    table = clients.table(clients.measure(arms, [Task([TOOL], steps)] * 3), 3)
    assert "| masking serve | 3.0 | 3.0 | 6.0 | 4.00× | 4.00× | 6 of 6 | 21 |" in table
    assert "| llama-server | 12.0 | 12.0 | 24.0 | 1.00× | 1.00× | 0 of 6 | 15 |" in table


def test_prose_is_counted_in_tokens_a_second():
    clock = iter([0, 8, 8, 10]).__next__
    rates = prose.measure(lambda _, limit: limit, clock, clients=4, tokens=10, repeats=1)
    assert "| a | 5.0 | 20.0 | 4.00× |" in prose.table({"a": rates}, 4)


def test_a_server_that_fails_to_start_says_why():
    failing = [sys.executable, "-c", "exit('No' + ' model.')"]
    with pytest.raises(MaskingError, match="No model"), hosting(failing):
        pass
