import signal

import pytest

from maskrcnn_benchmark.utils.signals import exiting_on_sigterm


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_during_a_finalizer_is_not_lost():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"), exiting_on_sigterm():
        Finalized()
