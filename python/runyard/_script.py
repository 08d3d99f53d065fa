"""Stands for the submitter's script in a process that a function's worker spawns."""


def __getattr__(name: str) -> object:
    from runyard._callee import definitions

    found = {} if name.startswith("__") else definitions()
    if name not in found:
        raise AttributeError(f"the submitted function does not use the script's {name}")
    return found[name]
