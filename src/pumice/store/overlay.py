"""Lays an adapter's own tokenizer, chat template and generation settings over its base model's."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pumice.store.small import TEMPLATE_FILES, Bundled, read_json

_SETTINGS = "tokenizer_config.json"


def overlaid(base: Bundled, adapter: Bundled) -> Bundled:
    """The adapter's files win. Its config.json, which some trainers add, is not read."""
    own = {name: each for name, each in adapter.contents.items() if name != "config.json"}
    outdated = {"special_tokens_map.json"} if _SETTINGS in own else set()
    has_template = (
        read_json(adapter / _SETTINGS).get("chat_template") or own.keys() & TEMPLATE_FILES
    )
    if has_template:
        outdated.update(TEMPLATE_FILES)
    kept = {name: each for name, each in base.contents.items() if name not in outdated}
    files = replace(
        base, contents=kept | own, paths=base.paths | {n: adapter.paths[n] for n in own}
    )
    # This one file holds both the tokenizer's settings and, in older models, the template.
    if template := read_json(base / _SETTINGS).get("chat_template"):
        if has_template and _SETTINGS not in own:
            return _edited(files, _SETTINGS, {"chat_template": None})
        if not has_template and _SETTINGS in own:
            return _edited(files, _SETTINGS, {"chat_template": template})
    return files


def with_vocabulary(files: Bundled, size: int) -> Bundled:
    """The files with another vocabulary size in config.json."""
    change: dict[str, Any] = {"vocab_size": size}
    if text := read_json(files / "config.json").get("text_config"):
        change = {"text_config": text | change}
    return _edited(files, "config.json", change)


def _edited(files: Bundled, name: str, changes: Mapping[str, Any]) -> Bundled:
    content = json.dumps({**read_json(files / name), **changes}).encode()
    return replace(files, contents={**files.contents, name: content})
