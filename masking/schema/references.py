"""Finding what a `$ref` points to, inside the document. Nothing is ever fetched."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from masking.schema.keywords import DRAFTS, subschemas
from masking.schema.limits import BadSchema


class Site(NamedTuple):
    """A schema where it stands in its document."""

    value: Any
    pointer: str
    base: str = "schema://document/"
    """The URI that references are relative to."""
    draft: int | None = None

    def inner(self, step: str, value: Any) -> Site:
        """The site of `value`, which stands at the relative pointer `step`."""
        base, draft = self.base, self.draft
        if isinstance(value, dict):
            if isinstance(declared := value.get("$schema"), str):
                draft = next((n for name, n in DRAFTS.items() if name in declared), draft)
            if identifier := _identifier(value, draft):
                base = _join(base, identifier)[0]
        return Site(value, self.pointer + step, base, draft)


def hides_siblings(schema: dict[str, Any], draft: int | None) -> bool:
    """Up to draft 7, the keywords beside a `$ref` mean nothing."""
    return draft is not None and draft <= 7 and "$ref" in schema


def _identifier(schema: dict[str, Any], draft: int | None) -> str:
    identifier = schema.get("id" if draft == 4 or (not draft and "$id" not in schema) else "$id")
    # A whole document keeps its name beside a `$ref`, or it couldn't be pasted into another.
    hidden = hides_siblings(schema, draft) and "$schema" not in schema
    return identifier if isinstance(identifier, str) and not hidden else ""


def _join(base: str, reference: str) -> tuple[str, str]:
    """The URI of the resource that `reference` names, and the fragment."""
    if reference.startswith("#"):
        return base, unquote(reference[1:])
    try:
        # `urljoin` resolves only in the schemes that it knows.
        uri, fragment = urldefrag(urljoin(base.replace("schema://", "ftp://"), reference))
    except ValueError:
        return reference, ""
    return uri.replace("ftp://document/", "schema://document/"), unquote(fragment)


class References:
    """The resources and anchors of one document."""

    def __init__(self, root: Site) -> None:
        self._named: dict[tuple[str, str], Site] = {}
        self.dynamic: dict[str, dict[str, Site]] = {}
        """The dynamic anchors of each resource. Draft 2019-09's one kind has the name ``."""
        self._root = root
        self._index(root)

    def _index(self, site: Site) -> None:
        self._named.setdefault((site.base, ""), site)
        if not isinstance(site.value, dict):
            return
        dynamic = "" if site.value.get("$recursiveAnchor") is True else None
        dynamic = site.value.get("$dynamicAnchor", dynamic)
        if isinstance(dynamic, str):
            self.dynamic.setdefault(site.base, {})[dynamic] = site
        old_style = _identifier(site.value, site.draft).partition("#")[2]
        for anchor in (site.value.get("$anchor"), dynamic, old_style):
            if isinstance(anchor, str):
                self._named.setdefault((site.base, anchor), site)
        for step, inner in subschemas(site.value):
            self._index(site.inner(step, inner))

    def resolve(self, site: Site, keyword: str) -> Site:
        """The target of the reference under `keyword`."""
        reference, pointer = site.value[keyword], f"{site.pointer}/{keyword}"
        uri, fragment = _join(site.base, reference)
        if (uri, "") not in self._named and not self._add_metaschema(uri, pointer):
            raise BadSchema(
                pointer,
                f"{reference!r} is outside the schema, and a $ref is never fetched. "
                "Copy its target into $defs.",
            )
        if fragment.startswith("/"):
            target = _follow(self._named[uri, ""], fragment)
            if target is None and reference.startswith("#"):
                # Generators put an `id` on every subschema, and still point from the top.
                target = _follow(self._root, fragment)
        else:
            target = self._named.get((uri, fragment))
        if target is None:
            raise BadSchema(pointer, f"{reference!r} points to nothing. Define it, or correct it.")
        return target

    def _add_metaschema(self, uri: str, pointer: str) -> bool:
        """The drafts' own metaschemas come with jsonschema, so they need no fetching."""
        from jsonschema_specifications import REGISTRY

        if uri in REGISTRY:
            self._index(Site(None, pointer, uri).inner("", REGISTRY.contents(uri)))
        return (uri, "") in self._named


def _follow(site: Site, pointer: str) -> Site | None:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(site.value, dict) and key in site.value:
            site = site.inner(f"/{step}", site.value[key])
        elif isinstance(site.value, list) and key.isdecimal() and int(key) < len(site.value):
            site = site.inner(f"/{step}", site.value[int(key)])
        else:
            return None
    return site
