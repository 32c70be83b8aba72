"""Fixes to the scheduler. Most are mixins, which go between our scheduler and the stock one."""
