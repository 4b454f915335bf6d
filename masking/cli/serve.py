"""`masking serve`: an endpoint with OpenAI's and Anthropic's APIs."""

import argparse
import logging
import os
import signal
import sys
import warnings
from functools import lru_cache

from masking.cli.setup import load_backend, load_mask, printable
from masking.errors import MaskingError
from masking.loading import collector_paused

_LONGEST_WARNING = 500


def run(args: argparse.Namespace) -> None:
    # uvicorn takes the signal over while it serves, and passes it on once it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with collector_paused():
            from masking.endpoint.server import HttpServer, base_url, listen
            from masking.endpoint.service import Service
            from masking.endpoint.settings import settings
            from masking.engine.local import LocalBackend
            from masking.tools.catalog import NO_TOOLS
    except ModuleNotFoundError as error:
        remedy = "In a checkout of tool-masking, run pip install '.[serve]'."
        raise MaskingError(f"serve needs {error.name}. {remedy}") from None
    if args.window is not None and args.window < 2:
        raise MaskingError(f"--window is a number of tokens, 2 or more, not {args.window}.")
    key = os.environ.get("MASKING_SERVE_KEY", "").strip() or None
    with listen(args.host, args.port, key) as listener:
        plain = load_mask(args, NO_TOOLS)
        service = Service(
            load_backend(args, stepwise=True),
            plain,
            args.model,
            exact=args.exact,
            window=args.window,
        )
        # Where memory is short, a coding agent's first prompt can be over the default.
        if args.cache_bytes is None and isinstance(service.backend, LocalBackend):
            service.backend.prefixes.keeps_oversized = True
        print(settings(base_url(listener), service.window, needs_key=bool(key)), flush=True)
        _start_log()
        # A forward pass gives up the GIL at each operation. While another thread parses a request,
        # it waits this long to get it back each time, and the default is 5 ms.
        sys.setswitchinterval(2e-4)
        cache = "keeps the history's cache" if service.splices else "computes the history again"
        logging.getLogger("masking.serve").info(
            "Serving %s at %s. A change of tools %s.", args.model, base_url(listener), cache
        )
        HttpServer(service, key).run([listener])


def _start_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("masking.serve").setLevel(logging.INFO)
    # Python would remember each text that it has shown, and clients can supply any number.
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = lambda message, *_, **__: _log_once(str(message)[:_LONGEST_WARNING])


@lru_cache(maxsize=256)
def _log_once(warning: str) -> None:
    """A warning names a client's tool or key, so it is kept from forging a line."""
    logging.getLogger("masking.serve").warning("warning: %s", printable(" ".join(warning.split())))
