"""Checks that a hybrid prompt's chunks stop where its states are wanted, and counts what came of it."""

from vllm.v1.request import RequestStatus

from rigs.simulation.engine import BLOCK


class MissedCheckpoint(AssertionError):
    pass


class CheckpointWatch:
    def __init__(self, counts):
        self._counts = counts
        # The hashes of the blocks at whose ends a chunk has stopped because its prompt left a known prefix.
        self._shared_prefixes = set()

    def after_step(self, scheduler, batch, hashes_of):
        self._counts["steps with transient states"] += bool(scheduler.retention_queue._transient)
        for request_id, num_tokens in batch.num_scheduled_tokens.items() if batch else ():
            request, checkpoints = (
                scheduler.requests.get(request_id),
                scheduler.checkpoints.positions.get(request_id, ()),
            )
            if request is None or request.status is not RequestStatus.RUNNING or not request.is_prefill_chunk:
                continue
            end = request.num_computed_tokens
            if any(end - num_tokens < position * BLOCK < end for position in checkpoints):
                raise MissedCheckpoint(f"a chunk of request {request_id} has run past a checkpoint")
            # The checkpoints for a prompt's end all lie within three blocks of it.
            if not end % BLOCK and end // BLOCK in checkpoints and end < request.num_prompt_tokens - 3 * BLOCK:
                self._shared_prefixes.add(hashes_of(request)[end // BLOCK - 1])
                self._counts["stops at a shared prefix"] += 1

    def after_hit(self, hashes, num_tokens):
        if num_tokens >= BLOCK and hashes[num_tokens // BLOCK - 1] in self._shared_prefixes:
            self._counts["hits at a shared prefix"] += 1
