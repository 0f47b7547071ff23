"""From a request to a plan. That runs no pass, and finds all that is wrong with the request."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lfm2_diffusion.decoding.frame import R
from lfm2_diffusion.decoding.params import DenoisingParams, EncodedPrompt, SpecialIds
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import PromptTooLong, RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.conversion import NO_CHAT
from lfm2_diffusion.request.checks import check_ids, in_use, refuse
from lfm2_diffusion.request.prompt import Chat, PromptEncoder, Raw
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Mode
from lfm2_diffusion.structured.compiler import Compiled, compile_all
from lfm2_diffusion.structured.vocabulary import Vocabulary
from lfm2_diffusion.tasks.calibration import PriorCache
from lfm2_diffusion.tasks.denoising import FOR_REMASKING, PLAIN, denoising_params, pick_mode
from lfm2_diffusion.tasks.dispatch import lay_out_request
from lfm2_diffusion.tasks.generate import Generate
from lfm2_diffusion.tasks.layout import LayOut, Layout, Planning, fixed_span
from lfm2_diffusion.tasks.sampling import PENALTIES, Logprobs, loop_penalty, sampling_params
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.detokenizer import Thought
from lfm2_diffusion.text.tokenizer import Tokenizer

# Frame 0 tells these only where they are in use.
RARE_SETTINGS = (
    *PENALTIES,
    "min_tokens",
    "ignore_eos",
    "top_k",
    "min_p",
    "continue_final_message",
    "reasoning_effort",
    "plain",
)


@dataclass(frozen=True)
class Planner:
    config: ModelConfig
    tokenizer: Tokenizer
    chat: ChatTemplate
    default_mode: Mode | None
    max_prompt_tokens: int
    max_model_len: int  # the model's, or less where the KV cache is smaller
    _priors: PriorCache = field(default_factory=PriorCache, init=False)

    @property
    def usable_length(self) -> int:
        """As `max_model_len` means it to a client: any prompt and answer of this length together are served."""
        return min(self.max_model_len, self.max_prompt_tokens + 1)

    def plan(
        self,
        request: Request,
        prompt: Chat | Raw | None = None,
        lay_out: LayOut[R] = lay_out_request,  # type: ignore[assignment]  # then R is its default
        *,
        shows_canvas: bool = False,
        logprobs: Logprobs | None = None,
        stop_token_ids: Sequence[int] = (),
        compiled: Compiled | None = None,
    ) -> Plan[R]:
        """Quick, and safe on any thread. Raises `RequestError`.

        The prompts of one request share a dict as `compiled`, so that each grammar is compiled once.
        """
        config, request = self.config, _settled(request)
        planning = self._planning(request, prompt or Chat(), stop_token_ids, {} if compiled is None else compiled)
        layout = lay_out(planning)
        if request.noise and not layout.original:
            raise RequestError("noise", "noise needs a canvas with fixed text, and without gaps.")
        if not config.chats and isinstance(layout.task, Generate) and layout.may_loop and not planning.prompt.suffix:
            raise RequestError("prompt", f"{NO_CHAT}. As it is, it fills gaps, and chooses labels and fields.")
        encoded = planning.encoder.encode(planning.prompt, request, layout.framing, layout.closed)
        if isinstance(planning.prompt, Chat) and not layout.framing.is_direct:
            layout = replace(layout, stopping=replace(layout.stopping, thought=self._thought(encoded.ids)))
            if planning.prompt.thinks(config, request):
                planning = replace(planning, request=request.with_defaults(config.thinking_defaults))
        if layout.elastic:
            layout = replace(layout, slots=layout.slots[: max(self.max_model_len - len(encoded.ids), 1)])
        denoising = denoising_params(planning, layout, pick_mode(planning, layout, self.default_mode, shows_canvas))
        needs_runners_up = _needs_runners_up(layout, denoising)
        return Plan(
            task=layout.task,
            prompt=replace(encoded, common=_common_length(layout.neutral_prompts) * config.wording.caches_examples),
            canvas=layout.slots,
            sampling=sampling_params(planning, layout, logprobs or Logprobs(), encoded.ids, needs_runners_up),
            denoising=denoising,
            stopping=layout.stopping,
            special=SpecialIds(
                vocab_size=config.vocab_size, eos_token_id=config.eos_token_ids[0], blank_id=config.blank_id
            ),
            positions=self._positions(planning, layout, encoded, denoising.mode),
            scored_tokens=layout.scored_tokens * (1 + len(layout.neutral_prompts)),
            room=max(len(layout.slots) - config.max_tokens, 0) if layout.elastic else 0,
            settings=_settings(planning, layout, denoising),
            original=layout.original,
            shared_canvas=layout.shared_canvas,
        )

    def _planning(self, request: Request, prompt: Chat | Raw, stop_ids: Sequence[int], compiled: Compiled) -> Planning:
        """After the checks that hold for every task."""
        config = self.config
        check_ids(config, "stop_token_ids", stop_ids)
        if (request.max_tokens or 0) > config.max_canvas:
            raise RequestError("max_tokens", f"max_tokens is {request.max_tokens}; the limit is {config.max_canvas}.")
        for name, cause in config.scheme.refuses.items():
            refuse(request, [name], cause)
        return Planning(
            request=request,
            prompt=prompt,
            stop_token_ids=stop_ids,
            config=config,
            tokenizer=self.tokenizer,
            encoder=PromptEncoder(config, self.tokenizer, self.chat, self.max_prompt_tokens),
            max_prompt_tokens=self.max_prompt_tokens,
            compile=lambda specs: compile_all(specs, compiled, self._vocabulary, config.max_canvas),
            priors=self._priors,
        )

    def _thought(self, prompt_ids: Sequence[int]) -> Thought | None:
        if not (tags := self.tokenizer.thought_ids):
            return None
        marks = {*tags, *self.config.eos_token_ids}
        return Thought(
            *tags, is_open=next((token for token in reversed(prompt_ids) if token in marks), None) == tags[0]
        )

    def _positions(self, planning: Planning, layout: Layout, prompt: EncodedPrompt, mode: Mode) -> int:
        """That the KV cache needs. Only the caller's own text counts against the limit."""
        longest, suffix = layout.longest or len(layout.slots), len(prompt.tail_ids) if planning.prompt.suffix else 0
        prompt_tokens = max(map(len, (prompt.ids, *layout.neutral_prompts)))
        if (total := prompt_tokens + longest + suffix) > self.max_model_len:
            message = f"Prompt and answer take {total} tokens; the limit is {self.max_model_len}."
            raise PromptTooLong("max_tokens", message)
        scheme = self.config.scheme
        wanted = scheme.spare_positions * (mode != "ar") + scheme.positions_for_gaps * layout.has_gaps
        wanted += layout.scored_tokens and scheme.positions_for_scoring(layout.scored_tokens)
        spare = min(wanted, self.max_model_len - total)
        return prompt_tokens + max(longest, len(layout.slots)) + len(prompt.tail_ids) + spare

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        """Made for the first grammar, so that a server without any pays nothing."""
        config = self.config
        closing = next((token for token in config.closing_ids if token not in config.eos_token_ids), None)
        return Vocabulary(self.tokenizer, config.vocab_size, config.eos_token_ids, config.suppress_tokens, closing)


def _settled(request: Request) -> Request:
    """With its seed, and with what its switches stand for."""
    request = request.with_defaults(PLAIN if request.plain else FOR_REMASKING if request.remask else {})
    return request.model_copy(update={"seed": secrets.randbits(31)}) if request.seed in (None, -1) else request


def _common_length(prompts: Sequence[Sequence[int]]) -> int:
    """Prompts that differ only in their text have in common what comes before it."""
    return next((place for place, ids in enumerate(zip(*prompts, strict=False)) if len({*ids}) > 1), 0)


def _needs_runners_up(layout: Layout, denoising: DenoisingParams) -> bool:
    """To stand in for an end that comes too early, or for the order to go by."""
    may_end_early = (fixed_span(layout.slots) and layout.stopping.ids) or layout.stopping.padding
    return bool(may_end_early) or denoising.order == "margin" or callable(denoising.order) or bool(denoising.remask)


def _settings(planning: Planning, layout: Layout, denoising: DenoisingParams) -> dict[str, object]:
    request = planning.request
    return {
        "max_tokens": len(layout.slots),
        **{name: getattr(denoising, name) for name in ("mode", "steps", "block_size")},
        **{name: getattr(request, name) for name in ("temperature", "top_p")},
        "loop_penalty": loop_penalty(planning, layout),
        **{name: getattr(denoising, name) for name in ("threshold", "tolerance", "order", "cache")},
        "stop": layout.stopping.stops,
        **in_use(request, RARE_SETTINGS),
        **({"grow": True} if denoising.growth else {}),
        **layout.settings,
    }
