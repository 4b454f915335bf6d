"""The grammar engines, which match a tool's arguments."""
