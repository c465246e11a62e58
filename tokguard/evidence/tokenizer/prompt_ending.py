"""What a saved tokenizer appends to a prompt."""

from __future__ import annotations

from typing import Any

from tokguard.upstream.tokenizer import undisturbed


class PromptEnding:
    def __init__(self, tokenizer: Any, *, causal: bool) -> None:
        """`causal` is whether the model is known to continue its prompt."""
        self._tokenizer, self._causal = tokenizer, causal

    @property
    def switched_to_eos(self) -> bool:
        """transformers 5 does not save the switch, only its effect. So a blank tokenizer of the class is asked."""
        tokenizer = self._tokenizer
        if not _appends_eos(tokenizer) or tokenizer.sep_token or "<extra_id_0>" in tokenizer.get_added_vocab():
            return False
        if getattr(tokenizer, "add_eos_token", False):
            return True
        try:
            with undisturbed():
                return not _appends_eos(type(tokenizer)())
        except Exception:  # The class needs files.
            return self._causal and tokenizer.bos_token is not None


def _appends_eos(tokenizer: Any) -> bool:
    framed, bare = (tokenizer.encode("a", add_special_tokens=framing) for framing in (True, False))
    return len(framed) > len(bare) and framed[-1] == tokenizer.eos_token_id != [None, *bare][-1]
