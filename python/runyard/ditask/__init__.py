"""The workers of `runyard ditask`, which run DI-engine's programs on the bus."""
