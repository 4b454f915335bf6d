"""The shell commands that start Claude Code and Codex on this server."""

import re

# Both agents shape their requests by the model's name, and know none by this one.
_MODEL = "local"
_MAX_OUTPUT = 8192


def settings(url: str, window: int | None, *, needs_key: bool) -> str:
    """A paragraph for each agent. A key is named, and never shown."""
    url = re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", url)
    start = "# Set MASKING_SERVE_KEY to your key first.\n\n" if needs_key else ""
    return f"{start}{_claude_code(url, window, needs_key)}\n\n{_codex(url, window, needs_key)}\n"


def _claude_code(url: str, window: int | None, needs_key: bool) -> str:
    token = '"$MASKING_SERVE_KEY"' if needs_key else "none"
    lines = [
        f"ANTHROPIC_BASE_URL='{url.removesuffix('/v1')}'",
        f"ANTHROPIC_AUTH_TOKEN={token} ANTHROPIC_API_KEY=",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
    ]
    if window:
        lines += [
            f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={window}",
            f"CLAUDE_CODE_MAX_OUTPUT_TOKENS={min(window // 8, _MAX_OUTPUT)}",
        ]
    return "# Claude Code\n" + " \\\n".join([*lines, f"claude --model {_MODEL}"])


def _codex(url: str, window: int | None, needs_key: bool) -> str:
    lines = [
        "# Codex",
        'mkdir -p "${CODEX_HOME:-$HOME/.codex}"',
        """cat > "${CODEX_HOME:-$HOME/.codex}/masking.config.toml" <<'END'""",
        f'model = "{_MODEL}"',
        'model_provider = "masking"',
        window and f"model_context_window = {window}",
        'web_search = "disabled"',
        "[model_providers.masking]",
        'name = "masking"',
        f'base_url = "{url}"',
        needs_key and 'env_key = "MASKING_SERVE_KEY"',
        "END",
        "codex --profile masking",
    ]
    return "\n".join(line for line in lines if isinstance(line, str))
