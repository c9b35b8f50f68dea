from ortserve.runtime.providers import all_devices


def is_present(provider, backend):
    return any(each.provider == provider and backend in each.backend and not each.problem for each in all_devices())
