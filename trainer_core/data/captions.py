"""A caption as the text encoder gets it."""

import re
import unicodedata
from collections.abc import Iterable

from ..errors import UserError

CAPTION_SUFFIXES = (".txt", ".caption")
PLACEHOLDER = "[trigger]"
PLACEHOLDER_PATTERN = re.compile(r"\[ ?trigger ?\]", re.IGNORECASE)
CAPTION_PLACEHOLDER_PATTERNS = {
    1: re.compile(re.escape(PLACEHOLDER)),
    2: re.compile(rf"{PLACEHOLDER_PATTERN.pattern}|\[name\]", re.IGNORECASE),
}
"""By dataset_version. ai-toolkit replaces [name] in a caption file with the trigger too."""
UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
"""Thai, Lao, Burmese, Khmer, Chinese and Japanese, and Korean, which attaches particles to a name."""
INVISIBLE_MARKUP = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\ufeff")
"""Terminal escape sequences from a captioner's redirected output, and byte-order marks from concatenated files."""
MAX_CHARACTERS = 8000
MAX_ALTERNATIVES = 100
LONG_BYTES = 2200
"""About 512 tokens of English. The audit has no tokenizer."""


def cleaned(text: str, source: object) -> str:
    """The text as one line."""
    caption = " ".join(unicodedata.normalize("NFC", text).split())
    if re.search("[\0\ud800-\udfff]", caption):
        raise UserError(f"{source} is not plain text. Save it as UTF-8.")
    if caption.startswith("{\\rtf"):
        raise UserError(f"{source} is rich text, as TextEdit and WordPad save it. Save it as plain text.")
    if len(caption) > MAX_CHARACTERS:
        raise UserError(f"{source} has {len(caption):,} characters. Shorten it to {MAX_CHARACTERS:,} or fewer.")
    return caption


def remove_invisible_markup(caption: str, source: object) -> str:
    """Also reject control characters, which UTF-16 without a byte-order mark has when it is decoded as UTF-8."""
    if re.search("[\x01-\x08]", caption):
        raise UserError(f"{source} is not plain text. Save it as UTF-8.")
    return " ".join(INVISIBLE_MARKUP.sub("", caption).split())


def captions_in(texts: Iterable[str], by_line: bool, source: object) -> list[str]:
    """The different captions that are not empty."""
    parts = (part for text in texts for part in (text.splitlines() if by_line else [text]))
    captions = list(dict.fromkeys(filter(None, (cleaned(part, source) for part in parts))))
    if len(captions) > MAX_ALTERNATIVES:
        raise UserError(f"{source} has {len(captions)} captions for one picture. Keep {MAX_ALTERNATIVES} or fewer.")
    return captions


def fill_placeholder(text: str, trigger: str, source: object, pattern: re.Pattern[str] = PLACEHOLDER_PATTERN) -> str:
    match = pattern.search(text)
    if match and not trigger.strip():
        raise UserError(f"{source} has {match[0]} in it, but no trigger is set. Set the trigger word.")
    return pattern.sub(lambda _: trigger.strip(), text)


def _contains_trigger(caption: str, trigger: str, dataset_version: int) -> bool:
    """Match whole words only, except next to a script that does not separate words with spaces."""
    before = r"(?<!\w)"
    after = r"(?!\w)"
    if dataset_version > 1:
        before = rf"(?:(?<![^\W{UNSPACED_SCRIPTS}])|(?=[{UNSPACED_SCRIPTS}]))"
        after = rf"(?:(?![^\W{UNSPACED_SCRIPTS}])|(?<=[{UNSPACED_SCRIPTS}]))"
    return bool(re.search(before + re.escape(trigger) + after, caption, re.IGNORECASE))


def with_trigger(caption: str, trigger: str, dataset_version: int = 2) -> str:
    trigger = trigger.strip()
    if not trigger or _contains_trigger(caption, trigger, dataset_version):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def with_class(caption: str, trigger: str, class_word: str) -> str:
    """The class in place of the trigger. "ohwx man" becomes "man", not "man man"."""
    class_word = class_word.strip()
    # Chinese and Japanese put no space around a word.
    pattern = rf"(?<![a-z0-9]){re.escape(trigger.strip())}(?: {re.escape(class_word)})?(?![a-z0-9])"
    return re.sub(pattern, lambda _: class_word, caption, flags=re.IGNORECASE)
