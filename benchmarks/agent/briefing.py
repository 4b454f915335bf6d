"""A system prompt as long as a coding agent's: a made-up repository's files, and its rules."""

from itertools import product
from random import Random

_PARTS = ("billing", "search", "gateway", "storage", "scheduler", "reports", "accounts", "mail")
_FILES = {
    "models": "defines the records that it stores",
    "routes": "maps each request to its handler",
    "client": "wraps the calls to other services",
    "config": "reads its settings at start-up",
    "errors": "lists the failures that callers may see",
    "jobs": "holds the work that runs at night",
    "cache": "keeps recent answers in memory",
    "schema": "checks what comes in from outside",
    "metrics": "counts requests and their delays",
    "queue": "hands slow work to the workers",
    "migrate": "moves old rows to the current tables",
    "limits": "caps what one customer may use",
    "audit": "records who changed what",
    "export": "writes the monthly archives",
    "health": "tells the load balancer whether it can take more work",
}
_RULES = (
    "Run its tests before you change it.",
    "Keep its public names as they are.",
    "It has {n} callers, so change it with care.",
    "Add a test for each fault that you fix there.",
    "Keep it under {n}0 lines.",
    "Ask before you add a dependency to it.",
    "Its comments say why a thing is done, and never what is done.",
    "Never log what customers have typed.",
)


def briefing(last_words: str) -> str:
    """About 4,000 of granite's tokens, and always the same."""
    rng, lines = Random(0), ["You work in a repository of eight services. These are its files.", ""]
    for part, (name, job) in product(_PARTS, _FILES.items()):
        rules = " ".join(rule.format(n=rng.randrange(12, 60)) for rule in rng.sample(_RULES, 2))
        lines.append(f"- `services/{part}/{name}.py` {job}. {rules}")
    return "\n".join([*lines, "", last_words])
