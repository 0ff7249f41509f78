"""Ways to watch the same training steps. Each docstring says what the tool records.

A tool takes a workload, and may return a remark for the table.
"""

from workloads import optimizer


def _train(model, work, adam, after_backward=lambda: None):
    for _ in range(work.steps):
        adam.zero_grad()
        work.loss(model(work.inputs), work.targets).backward()
        after_backward()
        adam.step()


def _leaves(model):
    return [(name, module) for name, module in model.named_modules() if not any(module.children())]


def bare(work):
    """Nothing."""
    model = work.build()
    _train(model, work, optimizer(model))


def norm_hooks(work):
    """The norm of each leaf module's output and of each parameter's gradient."""
    model, norms = work.build(), []
    for _, module in _leaves(model):
        module.register_forward_hook(lambda _, __, out: norms.append(out.detach().norm().item()))

    def gradient_norms():
        norms.extend(parameter.grad.norm().item() for parameter in model.parameters())

    _train(model, work, optimizer(model), gradient_norms)


def pytest_torch(work):
    """Each step's loss, total gradient norm, total update norm and non-finite gradients."""
    from pytest_torch import run_training

    def setup():
        model = work.build()
        return model, optimizer(model)

    def loss(model, inputs):
        return work.loss(model(inputs), work.targets)

    run_training(setup, work.inputs, loss_fn=loss, steps=work.steps).assert_healthy()


def torcheck(work):
    """No numbers. Checks that parameters change, and that they and leaf outputs are finite."""
    from torcheck import Registry

    model, registry = work.build(), Registry()  # the global registry would keep every model alive
    adam = optimizer(model)
    registry.register(adam)
    for name, parameter in model.named_parameters():
        registry.add_tensor(parameter, name, changing=True, check_nan=True, check_inf=True)
    for name, module in _leaves(model):
        # add_module would check each parameter a second time.
        registry._add_output_check(module, name, check_nan=True, check_inf=True)
    _train(model, work, adam)


def torchlens(work):
    """The graph of operations, with each one's full output and gradient. Checks nothing."""
    import torchlens as tl

    model = work.build()
    adam, outputs = optimizer(model), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    for _ in range(work.steps):
        adam.zero_grad()
        trace = tl.trace(model, work.inputs, capture=tl.options.CaptureOptions(save_grads=True))
        trace.log_backward(work.loss(outputs.pop(), work.targets))
        assert all(parameter.grad is not None for parameter in model.parameters())
        adam.step()
        trace.cleanup()


def examine(work, model, **options):
    from pytest_modelhealth import examine

    given = {name: getattr(work, name) for name in ("inputs", "targets", "loss", "steps")}
    return examine(model, optimizer=optimizer, **given, **options)


def _remark(health):
    # A finding starts a replay, so the time is no longer that of a healthy model.
    return ", ".join(f"found {finding.kind}" for finding in health.findings[:3])


def recording(work):
    """`examine(checks=())`: ten statistics of each input, output, gradient, weight and update."""
    return _remark(examine(work, work.build, checks=()))


def checking(work):
    """`examine()`: the same, with the probes and all built-in checks."""
    return _remark(examine(work, work.build))


def instance(work):
    """`examine(instance)`: the same, and the model is restored afterwards."""
    return _remark(examine(work, work.build()))


TOOLS = {
    tool.__name__.replace("_", "-"): tool
    for tool in (bare, norm_hooks, pytest_torch, torcheck, torchlens, recording, checking, instance)
}
