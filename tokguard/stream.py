"""Decoding one token at a time.

A token's text depends on its neighbours, so each is decoded behind a few earlier ones, whose own text is then cut off.
Byte-level tokens alone are just their bytes. `DecodeStream` is not used: it raises on invalid bytes, and is quadratic.
"""

from __future__ import annotations

import re
from codecs import charmap_encode, utf_8_decode
from collections.abc import Callable, Container
from operator import index
from typing import Any, SupportsIndex

from tokguard.upstream import streaming
from tokguard.upstream.streaming import at_risk

_REPLACEMENT = "\ufffd"
_SHORT_CONTEXT = 6
_LONG_RUN = 32
_BYTES_IN_A_CHARACTER = 4
_RUST_ID_LIMIT = 2**32
# Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | {
    0x100 + rank: byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class StreamDecoder:
    """Turns ids into text as they are generated. No id makes it raise.

    On valid text the chunks from `step` and `flush` add up to `tokenizer.decode(ids)`. Invalid bytes cost only
    themselves, and ids outside the vocabulary are passed over. Use one decoder for each sequence in flight.
    """

    def __init__(self, tokenizer: Any, skip_special_tokens: bool = False) -> None:
        self._vocabulary = vocabulary = _Vocabulary(tokenizer, bool(skip_special_tokens))
        self._decode, self._skip = vocabulary.decode, vocabulary.skip
        self._limit, self._needs_care = vocabulary.limit, vocabulary.needs_care
        self._byte_level = vocabulary.spelling if vocabulary.byte_level else None
        self._clean_up = streaming.CleanUp() if streaming.cleans_up(vocabulary.tokenizer) else None
        self._start()

    def _start(self) -> None:
        self._cut = b""  # the start of a character, from byte-level tokens
        self._anchor: list[int] = []  # the last context that had text
        self._context: list[int] = []  # the ids that new ones are decoded behind
        self._shown = ""  # the text of the context
        self._silent: list[int] = []  # ids after the context that have added no text yet
        self._waiting: list[int] = []  # bytes that the tokenizer would misread until the rest of them comes

    def step(self, id: SupportsIndex) -> str:
        """The text that this id settles, which is empty while a character is incomplete."""
        token = index(id)
        if not 0 <= token < self._limit:
            return ""
        if self._byte_level is not None:
            data = self._cut + self._byte_level[token]
            chunk, used = utf_8_decode(data, "replace", False)
            self._cut = data[used:]
        elif self._waiting or token in self._needs_care:
            chunk = self._gather(token)
        elif self._silent:
            chunk = "" if self._vocabulary.passes_over(token) else self._advance([token])
        else:
            # `_advance` for the usual token, spelled out because each call costs as much as the decoding.
            window, shown = [*self._context, token], self._shown
            try:
                text = self._decode(window, self._skip)
            except Exception:  # Python tokenizers raise errors of all kinds on ids that they cannot spell
                return ""
            chunk = text[len(shown) :]
            if not chunk or chunk[-1] == _REPLACEMENT or shown + chunk != text:
                chunk = "" if self._vocabulary.passes_over(token) else self._take([token], window, text)
            elif len(window) < _SHORT_CONTEXT:
                self._context, self._shown = window, text
            else:
                self._move_context([token], window)
        clean_up = self._clean_up
        return clean_up.feed(chunk) if clean_up and (clean_up.held or at_risk(chunk)) else chunk

    def flush(self) -> str:
        """The text still held back. The decoder is then ready for another sequence."""
        vocabulary = self._vocabulary
        last = self._waiting if vocabulary.rewrites or not self._waiting else vocabulary.replacement
        chunk = self._cut.decode(errors="replace") if vocabulary.byte_level else self._advance(last, final=True)
        self._start()
        return self._clean_up.feed(chunk, final=True) if self._clean_up else chunk

    def _gather(self, token: int) -> str:
        if self._vocabulary.passes_over(token):
            return ""
        self._waiting.append(token)
        ready = self._release()
        return self._advance(ready) if ready else ""

    def _release(self) -> list[int]:
        """Take the waiting ids that are safe to decode."""
        vocabulary, waiting = self._vocabulary, self._waiting
        if vocabulary.rewrites:
            count = streaming.rewritten_for_good(vocabulary.tokenizer, [*map(vocabulary.piece, waiting)])
            count = len(waiting) if len(waiting) > _LONG_RUN else count
            self._waiting = waiting[count:]
            return waiting[:count]
        # Byte fallback turns a whole run of bytes into U+FFFD if one is invalid, so it never gets to see such a byte.
        ready: list[int] = []
        while waiting:
            run = bytes(vocabulary.high_bytes.get(token, 0) for token in waiting)
            try:
                size = utf_8_decode(run, "strict", False)[1]
            except UnicodeDecodeError as error:
                ready += waiting[: error.start] + vocabulary.replacement
                del waiting[: error.end]
            else:
                ready += waiting[:size]
                del waiting[:size]
                break
        return ready

    def _advance(self, ids: list[int], final: bool = False) -> str:
        if not final and len(self._silent) > _LONG_RUN and self._stays_silent(ids):
            self._silent += ids
            return ""
        window = self._context + self._silent + ids
        try:
            text = self._decode(window, self._skip) if window else ""
        except Exception:
            return "".join(self._advance([token], final) for token in ids) if len(ids) > 1 else ""
        return _beyond(self._shown, text) if final else self._take(ids, window, text)

    def _take(self, ids: list[int], window: list[int], text: str) -> str:
        """What `ids` add to the text of the window that they end."""
        if text != self._shown:  # ByT5 shows nothing of a cut character, so there the last U+FFFD is a literal one
            text = self._settled(window, text)
        chunk = _beyond(self._shown, text)
        if not chunk:
            self._silent += ids
            return ""
        if len(window) < _SHORT_CONTEXT:
            self._context, self._shown = window, text
        else:
            self._move_context((self._silent + ids)[-_LONG_RUN:], window)
        self._silent = []
        return chunk

    def _move_context(self, ids: list[int], window: list[int]) -> None:
        text = "" if ids[0] in self._vocabulary.python_specials else self._text(ids)
        if self._settled(ids, text):
            self._anchor = ids
        else:
            # Behind these ids, the tokenizer would treat the next one as the start, and strip or add a space.
            if self._anchor and len(window) > 2 * _SHORT_CONTEXT:
                ids = self._anchor + ids
            else:
                ids = self._anchor = window[-_LONG_RUN:]
            text = self._text(ids)
        self._context, self._shown = ids, self._settled(ids, text)

    def _stays_silent(self, ids: list[int]) -> bool:
        """Try `ids` on the end of a long silent run, since decoding all of the run each time would be quadratic."""
        recent = self._context + self._silent[-2 * _BYTES_IN_A_CHARACTER :]
        return self._text(recent + ids) == self._text(recent)

    def _text(self, ids: list[int]) -> str:
        try:
            return self._decode(ids, self._skip)
        except Exception:
            return ""

    def _settled(self, ids: list[int], text: str) -> str:
        """`text` without its last U+FFFD, if that stands for a character that later bytes can complete."""
        return text[:-1] if text[-1:] == _REPLACEMENT and self._vocabulary.ends_mid_character(ids) else text


def _beyond(shown: str, text: str) -> str:
    if text.startswith(shown):
        return text[len(shown) :]
    # A few tokenizers move spaces in earlier text. What was sent cannot be taken back, and must not be sent twice.
    ends = [0, *(match.end() for match in re.finditer(r"\S", text))]
    return text[ends[min(len("".join(shown.split())), len(ends) - 1)] :]


class _Lookup(dict[int, bytes]):
    def __init__(self, find: Callable[[int], bytes]) -> None:
        self._find = find

    def __missing__(self, token: int) -> bytes:
        if found := self._find(token):
            self[token] = found
        return found


class _Vocabulary:
    """One face for transformers' tokenizers, processors and `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any, skip: bool) -> None:
        bare = hasattr(tokenizer, "id_to_token")
        if not bare and not hasattr(tokenizer, "convert_ids_to_tokens"):
            if not hasattr(getattr(tokenizer, "tokenizer", None), "convert_ids_to_tokens"):
                raise TypeError(f"StreamDecoder needs a tokenizer or a processor, not a {type(tokenizer).__name__}")
            tokenizer = tokenizer.tokenizer
        self.tokenizer, self.skip = tokenizer, skip
        self._rust = tokenizer if bare else streaming.plain_backend(tokenizer)
        self._passed_over: dict[int, bool] = {}
        self.byte_level = streaming.decodes_byte_level(self._rust)
        self.spelling = _Lookup(self._bytes)
        self.decode: Callable[[list[int], bool], str] = self._in_python if self._rust is None else self._rust.decode
        self.rewrites = streaming.rewrites_bytes(tokenizer)
        if self._rust is not None:
            self.limit, self._id = _RUST_ID_LIMIT, self._rust.token_to_id
        else:
            added = getattr(tokenizer, "added_tokens_decoder", None)
            self.limit = max(len(tokenizer), max(added or (), default=0) + 1)
            self._id = tokenizer.convert_tokens_to_ids
        self.python_specials = frozenset(tokenizer.all_special_ids if self._rust is None else ())
        self.high_bytes = self._high_bytes()
        """The byte that each of the tokens <0x80> to <0xFF> stands for."""
        self.needs_care: Container[int] = range(self.limit) if self.rewrites else self.high_bytes
        id_of = {byte: token for token, byte in self.high_bytes.items()}
        spelling = _REPLACEMENT.encode()
        self.replacement = [id_of[byte] for byte in spelling] if id_of.keys() >= set(spelling) else []

    def piece(self, token: int) -> Any:
        try:
            return self.tokenizer.convert_ids_to_tokens(token) if self._rust is None else self._rust.id_to_token(token)
        except Exception:
            return None

    def passes_over(self, token: int) -> bool:
        """Whether decoding acts as if the id were not there: it is unknown, or special and skipped."""
        if token not in self._passed_over:
            if self.piece(token) is None:
                return True
            try:
                self._passed_over[token] = self.skip and not self.decode([token], True) and self._special(token)
            except Exception:
                return True
        return self._passed_over[token]

    def ends_mid_character(self, ids: list[int]) -> bool:
        tail = b"".join(self.spelling[token] for token in ids[1 - _BYTES_IN_A_CHARACTER :])
        return utf_8_decode(tail, "replace", False)[1] < len(tail)

    def _bytes(self, token: int) -> bytes:
        """The bytes of a token, read as a byte-level one."""
        piece = self.piece(token)
        if piece is None or (self.skip and self.passes_over(token)):
            return b""
        if isinstance(piece, bytes):
            return piece
        try:
            return charmap_encode(piece, "strict", _BYTE_OF)[0]
        except UnicodeEncodeError:
            # Where a token's name has lost its bytes, assume that more may follow.
            return b"\xf0" if piece.endswith(_REPLACEMENT) and self._id(piece) != token else piece.encode()

    def _special(self, token: int) -> bool:
        return bool(self.decode([token], False)) or token in self.python_specials

    def _in_python(self, ids: list[int], skip: bool) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)

    def _high_bytes(self) -> dict[int, int]:
        first = self._id("<0x80>")
        if first is None or self.piece(first) != "<0x80>" or "<0x80>" in self.decode([first], False):
            return {}
        names = {byte: f"<0x{byte:02X}>" for byte in range(0x80, 0x100)}
        ids = {self._id(name): byte for byte, name in names.items()}
        return {token: byte for token, byte in ids.items() if self.piece(token) == names[byte]}
