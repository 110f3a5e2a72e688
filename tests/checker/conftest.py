from conformance.pytest_support.suites import Settings


def pytest_generate_tests(metafunc):
    is_marked = any(
        mark.args[0] == "seed" for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "seed" in metafunc.fixturenames and not is_marked:
        is_full = Settings.of(metafunc.config).depth == "full"
        metafunc.parametrize("seed", range(20 if is_full else 1))
