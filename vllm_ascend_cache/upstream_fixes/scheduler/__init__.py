"""Fixes to the scheduler. Each is a mixin, which goes between our scheduler and the stock one."""
