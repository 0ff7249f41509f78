"""A watchpoint and a check of our own. Both apply to the tests in this folder and below."""

from pytest_modelhealth import Finding, Watchpoint, model_health


class OutlierWatchpoint(Watchpoint):
    """Hits where one value towers over the rest of its tensor, which ruins int8 quantisation."""

    def __init__(self, tensors, peak_gt):
        super().__init__(tensors, peak_gt=peak_gt)

    def measure(self, tensor, quantity):
        rms = tensor.stat("rms")
        return tensor.stat("abs_max") / rms if rms else 0.0


def pytest_itemcollected(item):
    if item.get_closest_marker("model_health"):
        item.add_marker(model_health(watch=[OutlierWatchpoint("**:output", peak_gt=20)]))


def pytest_modelhealth_check(dump):
    """We serve in fp16, so no output may come near its largest number, 65,504."""
    for tensor in dump.select_tensors(":output$", use_regex=True, iterations=[0]):
        if (largest := tensor.stat("abs_max")) > 10_000:
            yield Finding(
                "exploding",
                layer=tensor.name.removesuffix(":output"),
                step=tensor.iteration,
                message=f"its output reaches {largest:,.0f}, too near the limit of fp16",
                hint="a scale or a normalisation is missing before this layer.",
                evidence={"abs_max": largest},
            )
            return
