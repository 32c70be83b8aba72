"""A user's own logits processors, for vLLM 0.23: one for each side of the temperature."""

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Force(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        token = (params.extra_args or {}).get("force")

        def force(output, logits):
            logits[token] = 1000
            return logits

        return None if token is None else force


class Sharpen(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return True

    def new_req_logits_processor(self, params):
        factor = (params.extra_args or {}).get("sharpen")
        return None if factor is None else lambda output, logits: logits * factor
