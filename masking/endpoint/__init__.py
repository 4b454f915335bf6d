"""`masking serve`: HTTP APIs over one engine.

A request passes `gate`, and `app` has a dialect such as `chat` read its body into a query. The
`service` builds the engine's requests from that, and the dialect writes their events back.
"""
