"""vLLM's real scheduler, and the real host tier, with a clock that the model of the chip advances."""

from collections.abc import Callable
from functools import partial
from math import inf
from unittest import mock

from vllm.v1.request import Request, RequestStatus

from benchmarks.waiting.chip import EMPTY_STEP_SECONDS, STEP_SECONDS, Chip, TimedTransfers
from benchmarks.waiting.figures import ANSWER, BEHIND_OTHERS, EVICTED, NEW, NO_ROOM, RESTORE, TAIL, Record
from benchmarks.waiting.variants import Variant
from rigs.scheduler import SAMPLED_TOKEN, Rig
from rigs.simulation import engine
from rigs.simulation.runtime import SimulatedRuntime

MAX_NUM_SEQS = 16


class Server:
    def __init__(self, chip: Chip, variant: Variant, skips_steps: bool = True) -> None:
        self.now = 0.0
        self._chip = chip = chip.with_pool(variant.pool)
        self._skips_steps, self._unit = skips_steps, variant.unit or chip.block_size
        self._rig = rig = _build(chip, variant, lambda: self.now)
        self._copies = rig.copies if variant.engine == "host" else None
        self._records: dict[Request, Record] = {}
        # Of the latest step: its time, what each prompt's chunk cost by cause, and whether a request found no room.
        self._seconds = 0.0
        self._chunks: dict[Request, dict[str, float]] = {}
        self._lacked_room = False
        self._num_decode_steps_in_a_row = 0
        self._rig_execute, rig.execute = rig.execute, self._execute
        self._rig_allocate, rig.manager.allocate_slots = rig.manager.allocate_slots, self._allocate

    @property
    def is_busy(self) -> bool:
        return self._rig.is_busy

    def add(self, record: Record) -> None:
        request = self._rig.add(record.turn.prompt(), record.turn.num_output_tokens, arrival_time=record.arrived_at)
        self._records[request] = record
        self._num_decode_steps_in_a_row = 0
        record.waits[BEHIND_OTHERS] += self.now - record.arrived_at

    def step(self, next_arrival: float = inf) -> list[Record]:
        """Returns the records of the requests that have ended."""
        if self._skips_steps and self._only_decodes():
            self._skip_steps(next_arrival)
        num_tokens_before = {request: request.num_output_tokens for request in self._records}
        self._lacked_room = False
        # Not the simulated engine's own `step`, which keeps another clock.
        batch = Rig.step(self._rig)
        for request, record in self._records.items():
            if record.ttft is None:
                self._explain_wait(request, record)
            if request.num_output_tokens > num_tokens_before[request]:
                record.add_token(self.now)
        ended = [self._records.pop(request) for request in num_tokens_before if request.is_finished()]
        all_ran = 0 < len(batch.num_scheduled_tokens) == len(self._rig.scheduler.running)
        has_changed = self._chunks or ended or batch.preempted_req_ids or (self._copies and self._copies.seconds)
        self._num_decode_steps_in_a_row = self._num_decode_steps_in_a_row + 1 if all_ran and not has_changed else 0
        return ended

    def close(self) -> None:
        if self._copies:
            self._rig.runtime.stop()

    def _allocate(self, *args, **kwargs):
        blocks = self._rig_allocate(*args, **kwargs)
        self._lacked_room |= blocks is None
        return blocks

    def _execute(self, batch):
        chip, self._chunks = self._chip, {}
        seconds = STEP_SECONDS if batch.num_scheduled_tokens else EMPTY_STEP_SECONDS
        if self._unit < chip.block_size:
            seconds += chip.block_copy_seconds * len(batch.kv_cache_block_copies or ())
        for request_id, num_tokens in batch.num_scheduled_tokens.items():
            request = self._rig.scheduler.requests[request_id]
            record, end = self._records[request], request.num_computed_tokens
            record.num_computed_tokens += num_tokens
            if num_tokens == 1 and record.ttft is not None:
                seconds += chip.decode_seconds(end)
            else:
                self._chunks[request] = costs = self._costs_of_chunk(record, end - num_tokens, end)
                seconds += sum(costs.values()) + chip.read_seconds(end - num_tokens)
        if self._copies:
            self._copies.seconds = 0.0
        output = self._rig_execute(batch)
        self._seconds = seconds + (self._copies.seconds if self._copies else 0.0)
        self.now += self._seconds
        return output

    def _costs_of_chunk(self, record: Record, start: int, end: int) -> dict[str, float]:
        known, costs = record.num_known_tokens, {}
        ends = known - known % self._chip.block_size, known, known + record.turn.num_answer_tokens, end
        for cause, stop in zip((EVICTED, TAIL, ANSWER, NEW), ends, strict=True):
            if start < min(stop, end):
                costs[cause] = self._chip.prefill_seconds(start, min(stop, end))
                start = min(stop, end)
        return costs

    def _explain_wait(self, request: Request, record: Record) -> None:
        if costs := self._chunks.get(request):
            # The step's fixed time counts as the request's own.
            work = sum(costs.values())
            own = min(self._seconds, work + STEP_SECONDS + self._chip.read_seconds(request.num_computed_tokens))
            record.waits.update({cause: own * cost / work for cause, cost in costs.items()})
            record.waits[BEHIND_OTHERS] += self._seconds - own
        elif request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
            record.waits[RESTORE] += self._seconds
        elif self._lacked_room and request.status is not RequestStatus.RUNNING:
            record.waits[NO_ROOM] += self._seconds
        else:
            record.waits[BEHIND_OTHERS] += self._seconds

    def _only_decodes(self) -> bool:
        """Whether the next steps will be like the last. A waiting request must have stayed out of two."""
        num_needed = 2 if len(self._records) > len(self._rig.scheduler.running) else 1
        return self._num_decode_steps_in_a_row >= num_needed and not (self._copies and self._copies.jobs)

    def _skip_steps(self, next_arrival: float) -> None:
        """Takes, without the scheduler, the steps in which no block fills and no request comes or ends."""
        chip, running = self._chip, self._rig.scheduler.running
        to_block_end = min(-request.num_computed_tokens % chip.block_size for request in running)
        most = min(to_block_end, *(request.max_tokens - request.num_output_tokens for request in running)) - 1
        seconds = STEP_SECONDS + sum(chip.decode_seconds(request.num_computed_tokens) for request in running)
        # The contexts grow meanwhile.
        seconds += chip.read_seconds(len(running) * most / 2)
        num_steps = int(min(most, (next_arrival - self.now) / seconds - 1))
        if num_steps <= 0:
            return
        self.now += num_steps * seconds
        if planner := getattr(self._rig.scheduler, "planner", None):
            planner.ranking.order.count_work(num_steps * len(running), num_steps)
        for request, record in self._records.items():
            if request.status is RequestStatus.RUNNING:
                request.append_output_token_ids([SAMPLED_TOKEN] * num_steps)
                request.num_computed_tokens += num_steps
                record.num_computed_tokens += num_steps
                record.gaps[seconds] += num_steps
                record.last_token_at = self.now
            elif record.ttft is None:
                record.waits[NO_ROOM if self._lacked_room else BEHIND_OTHERS] += num_steps * seconds


def _build(chip: Chip, variant: Variant, clock: Callable[[], float]) -> Rig:
    options = dict(
        layout=chip.layout, block_size=chip.block_size, hash_block_size=variant.unit, max_num_seqs=MAX_NUM_SEQS
    )
    options.update(max_num_batched_tokens=variant.batch, long_prefill_token_threshold=variant.threshold)
    options.update(clock=clock, options={"prefill_order": variant.order, "max_step_seconds": variant.step})
    if variant.engine != "host":
        return Rig(chip.num_blocks, stock=variant.engine == "stock", **options)
    num_slots = int(variant.host_gib * 2**30) // chip.block_bytes
    with mock.patch.object(engine, "LateTransfers", partial(TimedTransfers, chip)):
        return engine.SimulatedEngine(SimulatedRuntime(), chip.num_blocks, num_slots, checks_kv=False, **options)
