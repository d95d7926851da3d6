"""Process-level infrastructure: devices, storage, locks, signals, registries and connections between hosts."""
