"""Stands for the submitter's script in a Python that a function's worker starts."""


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    from runyard._callee import script_in_child

    return script_in_child().get(name)


if __name__ == "__main__":
    # A launcher such as Lightning's starts the script again, to come to the same call.
    from runyard._callee import call_again

    call_again()
