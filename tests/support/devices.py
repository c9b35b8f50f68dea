from ortserve.runtime.providers import all_devices
from ortserve.runtime.session import run_failure


def is_present(provider, backend):
    return any(each.provider == provider and backend in each.backend and not each.problem for each in all_devices())


def failure(message):
    return run_failure(RuntimeError(message))


def scores(predictions):
    return [
        [each["score"] for each in sorted(prediction, key=lambda each: each["label"])] for prediction in predictions
    ]
