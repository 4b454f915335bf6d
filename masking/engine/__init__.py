"""From a request to the events of its turn.

`core` has the types, `builder` makes a request, and `local` runs it on a model in this process.
"""
