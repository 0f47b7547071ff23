"""From a chat or a raw prompt to the ids that come before and after the canvas."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lfm2_diffusion.decoding.params import EncodedPrompt
from lfm2_diffusion.errors import PromptTooLong, RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.checks import check_ids, cleaned, encode, refuse_huge
from lfm2_diffusion.request.request import Options, Request
from lfm2_diffusion.text.chat import ChatTemplate, Message, Turn
from lfm2_diffusion.text.detokenizer import stripped
from lfm2_diffusion.text.tokenizer import Tokenizer

THINKING = "enable_thinking"


@dataclass(frozen=True, kw_only=True)
class Prompt:
    suffix: str = ""  # text that follows the answer
    bidirectional_spans: tuple[tuple[int, int], ...] = ()  # half-open, in tokens


@dataclass(frozen=True)
class Chat(Prompt):
    """The request's own `prompt` or `messages`, through the chat template."""

    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    tool_turns: tuple[Turn, ...] = ()  # the messages with calls and results as such, for a template that takes tools

    def thinks(self, config: ModelConfig, request: Options) -> bool:
        """If the answer has room for that."""
        by_effort = request.reasoning_effort != "none" if request.reasoning_effort else config.thinks
        return bool(self.chat_template_kwargs.get(THINKING, by_effort))


@dataclass(frozen=True)
class Raw(Prompt):
    """Text or token ids, with no template and no trimming."""

    content: str | tuple[int, ...]
    add_special_tokens: bool = True  # before text, if the tokenizer has a start token


class Framing(NamedTuple):
    """What a task adds to a chat."""

    turns: tuple[Turn, ...] = ()  # in place of the caller's messages
    hint: str = ""  # before the user's last message
    form: str = ""  # after the user's last message
    default_message: str = ""  # for a request without a message
    prefill: str = ""  # the start of the assistant's turn
    is_bare: bool = False  # the caller lays out the whole turn, so no empty thought goes before it
    is_direct: bool = False  # the answer's form leaves no room for a thought
    opening: str = ""  # of a call, in the template's own text


@dataclass(frozen=True)
class PromptEncoder:
    """Its methods raise `RequestError`."""

    config: ModelConfig
    tokenizer: Tokenizer
    chat: ChatTemplate
    max_prompt_tokens: int

    def encode(self, prompt: Chat | Raw, request: Request, framing: Framing, closed: bool) -> EncodedPrompt:
        """A `closed` answer is followed by the end of its turn."""
        messages = self.messages(request, framing.default_message) if isinstance(prompt, Chat) else ()
        if request.continue_final_message and not (messages and messages[-1].role == "assistant"):
            raise RequestError(
                "continue_final_message", "continue_final_message needs a last message of the assistant's."
            )
        if isinstance(prompt, Chat):
            ids = self._chat_ids(self._turns(messages, prompt, framing), prompt, framing, request)
        else:
            ids = self._raw_ids(prompt)
        if not ids:
            raise RequestError("prompt", "empty prompt")
        if len(ids) > self.max_prompt_tokens:
            raise PromptTooLong("prompt", f"The prompt has {len(ids)} tokens; the limit is {self.max_prompt_tokens}.")
        self._check_spans(prompt, len(ids))
        suffix_ids = encode(self.tokenizer, "suffix", prompt.suffix, self.max_prompt_tokens)
        has_closing = not self.config.chats or (closed and not suffix_ids)
        return EncodedPrompt(
            ids=tuple(ids),
            messages=messages,
            tail_ids=(*suffix_ids, *self.config.closing_ids * has_closing),
            bidirectional_spans=prompt.bidirectional_spans,
            cache_salt=request.cache_salt,
        )

    def messages(self, request: Request, default: str = "") -> tuple[Message, ...]:
        """The request's messages, cleaned. A `prompt` is stripped too, but for an indent."""
        if request.prompt is not None and request.messages is not None:
            raise RequestError("prompt", "Give prompt or messages, not both.")
        given = request.messages or (Message(role="user", content=stripped(request.prompt or "") or default),)
        refuse_huge("prompt", sum(len(message.content) for message in given), self.max_prompt_tokens)
        field = "prompt" if request.messages is None else "messages"
        messages = [Message(role=message.role, content=cleaned(field, message.content)) for message in given]
        if self.config.chats and not any(message.content.strip() for message in messages):
            raise RequestError(field, "empty prompt")
        return tuple(messages)

    def _turns(self, messages: tuple[Message, ...], chat: Chat, framing: Framing) -> list[Turn]:
        turns: list[Turn] = [(message.role, message.content) for message in messages]
        if given := framing.turns or (chat.tool_turns if chat.tool_turns and self.chat.call_form else ()):
            refuse_huge("prompt", len(framing.prefill) + sum(len(turn[1]) for turn in given), self.max_prompt_tokens)
            turns = [(turn[0], cleaned("prompt", turn[1]), *turn[2:]) for turn in given]
        if framing.turns and turns[0][0] == "system" and not self.chat.takes_system:
            turns[:2] = [("user", "\n\n".join(turn[1] for turn in turns[:2]))]
        if framing.hint or framing.form:
            asked = turns.pop()[1] if turns[-1][0] == "user" else ""
            turns.append(("user", "\n\n".join(filter(None, (framing.hint, asked, framing.form)))))
        return turns

    def _chat_ids(self, turns: list[Turn], chat: Chat, framing: Framing, request: Request) -> list[int]:
        if request.continue_final_message:
            return self.chat.encode(turns, chat.chat_template_kwargs, continue_final_message=True)
        options, thought = dict(chat.chat_template_kwargs), list(self.config.empty_thought_ids)
        if options.get(THINKING) and framing.is_direct and thought and "tools" not in options:
            cause = "A grammar, labels, gaps and fixed text leave no room for a thought"
            raise RequestError("chat_template_kwargs", f"{cause}: leave out {THINKING}.")
        thinks = chat.thinks(self.config, request) and not framing.is_direct
        if THINKING in options or request.reasoning_effort:
            options[THINKING] = thinks
        ids = self.chat.encode(turns, options)
        if not (framing.is_bare or thinks or ids[-len(thought) :] == thought):
            ids += thought
        if framing.opening:
            ids += self.tokenizer.encode_marked(framing.opening, is_start=False)
        return ids + self.tokenizer.encode(cleaned("prompt", framing.prefill))

    def _raw_ids(self, prompt: Raw) -> list[int]:
        if isinstance(prompt.content, str):
            refuse_huge("prompt", len(prompt.content), self.max_prompt_tokens)
            return self.tokenizer.encode_raw(prompt.content, prompt.add_special_tokens)
        check_ids(self.config, "prompt", prompt.content)
        return list(prompt.content)

    def _check_spans(self, prompt: Prompt, tokens: int) -> None:
        """Spans that overlap run as one pass."""
        first = last = 0
        for start, stop in sorted(prompt.bidirectional_spans):
            if (limit := self.config.scheme.longest_span) == 0:
                raise RequestError(
                    "read", "This model reads its prompt in fixed blocks, so it cannot honour djev_bidir."
                )
            if not 0 <= start < stop <= tokens:
                raise RequestError("read", f"A bidirectional span must lie within the prompt's {tokens} tokens.")
            first, last = first if start < last else start, max(last, stop)
            if limit and last - first > limit:
                raise RequestError("read", f"A bidirectional span has {last - first} tokens; the limit is {limit}.")
