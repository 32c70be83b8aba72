"""A user's logits processor for this line. For a request that asks, it bans every token that the answer has."""

import numpy as np
import torch

from rigs.harness import LINE


def _asks(params):
    return bool((params.extra_args or {}).get("no_repeats"))


if LINE != "0.35":
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

    class NoRepeats(AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            def ban(drawn, logits):
                for token in drawn:
                    logits[token] = -1e4
                return logits

            return ban if _asks(params) else None

else:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

    class NoRepeats(LogitsProcessor):
        """It reads the device's tensors, as a kernel would."""

        def __init__(self, vllm_config, req_states):
            self.states, self.staged = req_states, np.zeros(req_states.max_num_reqs, bool)

        def add_request(self, req_idx, sampling_params):
            self.staged[req_idx] = _asks(sampling_params)
            return _asks(sampling_params)

        def apply_staged_writes(self):
            self.asks = self.staged.copy()

        def apply(self, logits, ctx):
            assert self.asks[ctx.idx_mapping_np].any()
            states = self.states
            history, starts, ends = (
                one.gpu.tolist() for one in (states.all_token_ids, states.prompt_len, states.total_len)
            )
            inputs, offsets, positions = ctx.input_ids.tolist(), ctx.expanded_local_pos.tolist(), ctx.pos.tolist()
            banned = torch.zeros(logits.shape, dtype=torch.bool)
            for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
                if self.asks[slot]:
                    assert positions[row] - offsets[row] < ends[slot]
                    drafts = inputs[row - offsets[row] + 1 : row + 1]
                    banned[row, history[slot][starts[slot] : ends[slot]] + drafts] = True
            return logits.masked_fill_(banned.to(logits.device), -1e4)
