"""The loop, the scheduler and the caches."""
