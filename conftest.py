# pytester drops the modules that an in-process run imported first, and torch cannot load twice.
import torch
import torch._dynamo
from hypothesis import settings

pytest_plugins = ["pytester"]

# Tiny models gain nothing from threads, and parallel workers would fight over them.
torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
