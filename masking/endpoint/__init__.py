"""`masking serve`: OpenAI's chat completions over a `ToolMask` and a backend.

A request passes `gate`, and `app` hands it to the `scheduler`. That has the `service` read it
(`request`) and build its prompt (`history`), and runs its turns, which `reply` puts into words.
"""
