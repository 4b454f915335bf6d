"""The agent loop: an append-only context on one KV cache, a policy and a workspace.

`Conversation`, `Policy` and `Workspace` come from `masking`. These are the types they hand out.
"""

from masking.agent.loop import Observation, Outcome
from masking.agent.stats import Compaction, Stats, Tokens

__all__ = ["Compaction", "Observation", "Outcome", "Stats", "Tokens"]
