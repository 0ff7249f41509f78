from pytest_modelhealth.backends.torch.loops.patching import patched as patched
