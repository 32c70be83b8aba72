"""A worker extension through which tests look inside a running engine, with the plugin on or off."""

import torch


class Probe:
    def classes(self):
        """The modules of the worker's and its sampler's classes, each followed by those of their bases."""
        return [[base.__module__ for base in type(part).__mro__] for part in (self, self.model_runner.sampler)]

    def num_remembered(self):
        """Generators in the cache, seeds handed out, token counts and prompts, that the worker still holds."""
        runner, core = self.model_runner, self.model_runner.sampler.core
        return len(core.generators), len(runner.seeds), len(core.token_counts), len(runner.prompts)

    def kernel_block_sizes(self):
        """On 0.23: the one that the drafter finds its KV slots with, and the real one."""
        runner = self.model_runner
        return [
            runner.drafter.kernel_block_size,
            runner.input_batch.block_table[runner.drafter.kv_cache_gid].block_size,
        ]

    def watch_rows(self):
        """From now on, count the times that a request is sampled in another row than in the step before."""
        runner = self.model_runner
        self.num_moves, self.last_rows = 0, {}
        if "sample_tokens" in vars(runner):
            return
        sample_tokens = runner.sample_tokens

        def watched(*args, **kwargs):
            batch = getattr(runner.execute_model_state, "input_batch", None) or runner.input_batch
            rows = {request: row for row, request in enumerate(batch.req_ids)}
            self.num_moves += sum(self.last_rows.get(request, row) != row for request, row in rows.items())
            self.last_rows = rows
            return sample_tokens(*args, **kwargs)

        runner.sample_tokens = watched

    def row_moves(self):
        return self.num_moves

    def spoil_logits_after(self, token, value):
        """Make the lookup model's logits all `value` wherever they would follow `token`."""
        from rigs.lookup import TABLE

        model = self.model_runner.get_model()
        compute_logits, mark = model.compute_logits, TABLE[token].to(self.device)

        def spoilt(*args, **kwargs):
            logits = compute_logits(*args, **kwargs)
            return torch.where((logits == mark).all(1, keepdim=True), float(value), logits)

        model.compute_logits = spoilt
