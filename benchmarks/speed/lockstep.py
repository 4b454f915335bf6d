"""Steps of all engines in one process, taking turns, so that a drifting machine slows all alike."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from benchmarks.speed.appliers import APPLIERS, REMEMBERED
from benchmarks.speed.contenders import Contender, LLGuidance, Ours, Peer, XGrammar
from benchmarks.speed.measure import ROWS, WORKING_SET, Bench, pick_applier
from benchmarks.speed.workload import Json

_PEERS: dict[str, type[Peer]] = {"xgrammar": XGrammar, "llguidance": LLGuidance}
_DECODING = [applier for applier in APPLIERS if applier != REMEMBERED]


def steps(size: int) -> Iterator[Json]:
    """Mean seconds by batch and engine. Each peer runs with and without remembered masks."""
    bench = Bench()
    tools = bench.workload.catalog(size)
    contenders: dict[str, Contender] = {"tool-masking": Ours(bench.tokenizer)}
    for name, kind in _PEERS.items():
        contenders[name], remembering = kind(bench.tokenizer), kind(bench.tokenizer)
        remembering.applier = REMEMBERED
        contenders[f"{name}, remembered"] = remembering
    warm_up = bench.rows(tools[:WORKING_SET], ROWS, 0)
    yield {}
    for contender in contenders.values():
        contender.load(tools)
        bench.steps(contender, warm_up, 1)
        bench.steps(contender, warm_up, 32)
    means = {}
    for seed, batch in enumerate((1, 32), 1):
        for name in _PEERS:
            pick_applier(bench, contenders[name], warm_up, batch, _DECODING)
        seconds: dict[str, list[float]] = defaultdict(list)
        for rows in bench.rows(tools[:WORKING_SET], ROWS, seed).split(batch):
            for name, contender in contenders.items():
                seconds[name] += bench.steps(contender, rows, batch)
        means[str(batch)] = {name: fmean(each) for name, each in seconds.items()}
    yield means
