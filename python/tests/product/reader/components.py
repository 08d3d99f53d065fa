from torchx import specs


def train() -> specs.AppDef:
    role = specs.Role("train", image="", entrypoint="python3", args=["train.py"])
    return specs.AppDef("train", [role])
