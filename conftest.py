# pytester drops the modules that an in-process run imported first, and torch cannot load twice.
import os
from importlib import import_module
from importlib.util import find_spec

import torch
from hypothesis import settings

# Triton reads this when it is first imported, which torch._dynamo does.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
import_module("torch._dynamo")

# Loaded twice, these would mix two copies of their own classes, depending on the test order.
for name in ("transformers.modeling_utils", "peft"):
    if find_spec(name.partition(".")[0]):
        import_module(name)

pytest_plugins = ["pytester"]

# Tiny models gain nothing from threads, and parallel workers would fight over them.
torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
