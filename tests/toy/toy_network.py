"""transformers' LFM2 made bidirectional, so that the toy checkpoint owes nothing to this package's own network."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import Lfm2Config, Lfm2Model
from transformers.models.lfm2.modeling_lfm2 import Lfm2Attention, Lfm2ShortConv


class CentredConv(Lfm2ShortConv):
    """The gated convolution over positions t-1, t and t+1, where the causal one reads t-2, t-1 and t."""

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        in_gate, out_gate, values = self.in_proj(hidden_states).chunk(3, dim=-1)
        padded = functional.pad(in_gate * values, (0, 0, 1, 1))  # [batch, length + 2, hidden]
        left, centre, right = self.conv.weight[:, 0].T.contiguous()
        mixed = left * padded[:, :-2] + centre * padded[:, 1:-1] + right * padded[:, 2:]
        output: Tensor = self.out_proj(out_gate * mixed)
        return output


class BidirectionalLfm2(nn.Module):
    """Its state dict has the names of the real checkpoint: the `lfm2.` prefix, and no head, which is tied."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.lfm2 = Lfm2Model(Lfm2Config.from_dict({**config, "attn_implementation": "sdpa"}))
        for module in self.lfm2.modules():
            if isinstance(module, Lfm2ShortConv):
                module.__class__ = CentredConv
            elif isinstance(module, Lfm2Attention):
                module.is_causal = False

    def forward(self, ids: Tensor) -> Tensor:
        """Map unpadded ids [batch, length] to normalised final states [batch, length, hidden]."""
        states: Tensor = self.lfm2(ids, attention_mask={"full_attention": None, "conv": None}).last_hidden_state
        return states

    def logits(self, states: Tensor) -> Tensor:
        """Score every embedding row, filler included."""
        return functional.linear(states, self.lfm2.embed_tokens.weight)
